//! These tests run a sidecar on a data folder that the disk has damaged. The store's own tests
//! damage every page in turn.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use serde_json::Value;

use crate::data_folder::contents;
use crate::formats::unpack;
use crate::support::*;

const PAGE: usize = 4096;

/// Changes each place where the store's files have this text. `harm` returns where to write, and
/// what.
fn spoil(folder: &Path, text: &str, harm: impl Fn(usize, u8) -> (usize, Vec<u8>)) {
    let mut places = 0;
    for name in ["store.redb", "journal.0", "journal.1"] {
        let bytes = fs::read(folder.join(name)).unwrap();
        let file = File::options().write(true).open(folder.join(name)).unwrap();
        for at in memchr::memmem::find_iter(&bytes, text) {
            let (at, new) = harm(at, bytes[at]);
            file.write_all_at(&new, at as u64).unwrap();
            places += 1;
        }
    }
    assert!(places > 0, "{text} is not stored");
}

fn flip(bits: u8) -> impl Fn(usize, u8) -> (usize, Vec<u8>) {
    move |at, byte| (at, vec![byte ^ bits])
}

fn zero_page(at: usize, _: u8) -> (usize, Vec<u8>) {
    (at - at % PAGE, vec![0; PAGE])
}

fn named(name: &str) -> Message {
    let message = Message::to("q").delay(HOUR_MS).body(format!("<{name}>"));
    message.header("x-delay-id", text(name))
}

fn lines(text: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap();
    text.lines().map(parse).collect()
}

fn reported(folder: &Path) -> Vec<Value> {
    let paths = fs::read_dir(folder.join("damaged")).unwrap();
    let paths = paths.map(|it| it.unwrap().path());
    let lists = paths.filter(|path| path.extension().unwrap() == "jsonl");
    let texts = lists.map(|path| fs::read_to_string(path).unwrap());
    lines(&String::from_iter(texts))
}

async fn release_all(sidecar: &Sidecar) {
    sidecar.ask(&["release", "--all", "--yes"]).await;
}

/// Returns a rig whose messages are in the tables, because an export makes a checkpoint.
async fn rig_with(messages: impl IntoIterator<Item = Message>) -> Rig {
    let rig = Rig::local(&[]).await;
    rig.schedule(messages).await;
    rig.sidecar.ask(&["export"]).await;
    rig
}

async fn salvage(folder: &Path, export: &Path) -> CommandOutput {
    let mut command = xdelay();
    command.arg("salvage").arg(export);
    command.arg("--data-dir").arg(folder);
    CommandOutput::of(command, "").await
}

#[tokio::test]
async fn a_flipped_bit_is_corrected_in_the_tables_and_in_the_middle_of_the_journal() {
    let mut rig = rig_with([named("tables")]).await;
    for name in ["journal", "behind"] {
        rig.schedule([named(name)]).await;
    }
    assert!(rig.sidecar.terminate().await.success());
    for body in ["<tables>", "<journal>"] {
        spoil(&rig.sidecar.setup.data_dir, body, flip(1));
    }
    rig.sidecar.restart().await;
    release_all(&rig.sidecar).await;
    for body in ["<tables>", "<journal>", "<behind>"] {
        assert_eq!(rig.inbox.next().await.text(), body);
    }
    assert_eq!(rig.sidecar.metric("xdelay_store_repairs_total").await, 2.0);
    assert_eq!(rig.sidecar.metric("xdelay_damaged_messages").await, 0.0);
}

#[tokio::test]
async fn a_damaged_message_is_set_aside_named_and_counted_and_the_rest_go_on() {
    let mut rig = rig_with(["first", "spoilt", "last"].map(named)).await;
    let message = rig.sidecar.pending("id=spoilt").await.remove(0);
    assert!(rig.sidecar.terminate().await.success());
    let folder = rig.sidecar.setup.data_dir.clone();
    spoil(&folder, "<spoilt>", flip(0b11));
    rig.sidecar.restart().await;

    let export = rig.sidecar.attempt(&["export"], "").await;
    assert!(export.succeeded && export.stderr.contains("lacks 1 damaged message"));
    let import = rig
        .sidecar
        .attempt(&["import", "--dry-run"], &export.stdout);
    assert!(import.await.stderr.contains("lacks 1 damaged message"));
    let [loss] = &reported(&folder)[..] else {
        panic!("not one message is reported")
    };
    let log = rig.sidecar.logs();
    for field in ["receipt", "vhost", "due", "id"] {
        assert_eq!(loss[field], message[field]);
        assert!(log.contains(loss[field].as_str().unwrap()), "{log}");
    }
    assert!(loss["bytes_base64"].is_string() && !log.contains("spoilt>"));

    rig.sidecar.restart().await;
    assert_eq!(rig.sidecar.metric("xdelay_damaged_messages").await, 1.0);
    assert!(
        rig.sidecar
            .ask(&["status"])
            .await
            .contains("has cost 1 message")
    );
    release_all(&rig.sidecar).await;
    for body in ["<first>", "<last>"] {
        assert_eq!(rig.inbox.next().await.text(), body);
    }
    rig.assert_idle().await;
    rig.await_pending(0).await;
    fs::remove_dir_all(folder.join("damaged")).unwrap();
    assert_eq!(rig.sidecar.metric("xdelay_damaged_messages").await, 0.0);
}

#[tokio::test]
async fn pages_that_are_zeroed_under_a_running_sidecar_cost_only_their_own_messages() {
    // These messages are too many for the store's cache, which would hide the damage.
    const COUNT: usize = 30;
    let large = |n: usize| {
        let padding = " ".repeat(1 << 19);
        named(&n.to_string()).body(format!("{padding}<{}>{padding}", n % 2))
    };
    let mut rig = Rig::local(&[]).await;
    rig.schedule((0..COUNT).map(large)).await;
    rig.sidecar.ask(&["export", "/dev/null"]).await;
    let folder = rig.sidecar.setup.data_dir.clone();
    // A journal that is damaged under a running sidecar is never read again.
    spoil(&folder, "<1>", zero_page);

    rig.sidecar.ask(&["export", "/dev/null"]).await;
    assert_eq!(reported(&folder).len(), COUNT / 2);
    release_all(&rig.sidecar).await;
    for arrival in rig.inbox.take(COUNT / 2).await {
        assert!(arrival.body == large(0).body);
    }
    rig.assert_idle().await;
    rig.await_pending(0).await;
}

#[tokio::test]
async fn a_folder_that_will_not_open_is_salvaged_and_left_as_it_is() {
    let mut rig = rig_with(["kept", "cancelled"].map(named)).await;
    let (folder, out) = (rig.sidecar.setup.data_dir.clone(), scratch_dir());
    let export = out.path().join("export");
    assert!(
        salvage(&folder, &export)
            .await
            .stderr
            .contains("another xdelay")
    );
    rig.sidecar.ask(&["cancel", "--id", "cancelled"]).await;
    // Each message fills its page of the journal, so that the damage takes only one commit.
    for name in ["ahead", "wiped", "behind"] {
        let padding = " ".repeat(PAGE);
        let body = format!("{padding}<{name}>{padding}");
        rig.schedule([named(name).body(body)]).await;
    }
    // A stop acks the intake, which would otherwise bring the lost message in again.
    assert!(rig.sidecar.terminate().await.success());
    spoil(&folder, "<wiped>", zero_page);
    let before = contents(&folder);
    rig.sidecar.respawn();
    assert!(!rig.sidecar.process.exited().await.success());
    assert!(rig.sidecar.logs().contains("`xdelay salvage`"));

    // In a user namespace, the modes bind root too.
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    before
        .keys()
        .for_each(|path| set_mode(path, 0o400).unwrap());
    set_mode(&folder, 0o500).unwrap();
    let mut command = tokio::process::Command::new("unshare");
    command.arg("--user").arg(xdelay().as_std().get_program());
    command.arg("salvage").arg(&export);
    command.arg("--data-dir").arg(&folder);
    let ran = CommandOutput::of(command, "").await;
    set_mode(&folder, 0o700).unwrap();
    assert!(ran.succeeded && ran.stderr.contains("in doubt"), "{ran:?}");
    assert!(!salvage(&folder, &folder.join("export")).await.succeeded);
    assert!(!salvage(&folder, &export).await.succeeded);
    assert!(contents(&folder) == before);
    let list = lines(&fs::read_to_string(out.path().join("export.damaged")).unwrap());
    assert_eq!(list.iter().filter(|it| it["messages"] == 1).count(), 1);

    let fresh = Sidecar::on(&rig.vhost).start().await;
    fresh.ask(&["import", export.to_str().unwrap()]).await;
    let pending = fresh.pending("").await;
    let ids = Vec::from_iter(pending.iter().map(|it| &it["id"]));
    assert_eq!(ids, ["kept", "ahead", "behind"], "{list:?}");
}

#[tokio::test]
async fn a_folder_of_every_format_is_salvaged_whole_and_repaired_at_its_start() {
    for sample in ["folder-2-killed.tar.gz", "folder-3-killed.tar.gz"] {
        let (folder, out) = (unpack(sample).await, scratch_dir());
        let salvaged = async |name| {
            let export = out.path().join(name);
            assert!(salvage(folder.path(), &export).await.succeeded);
            fs::read_to_string(export).unwrap()
        };
        // The version, a mark and a front come first.
        assert_eq!(salvaged("sound").await.lines().count(), 3 + 1009);
        spoil(folder.path(), "body 555", flip(0b11));
        let expected = salvaged("damaged").await;
        assert!(expected.lines().count() == 3 + 1009 && !expected.contains("id-555"));

        let setup = Sidecar::at(&format!("amqp://127.0.0.1:{}/%2f", free_port()));
        let mut sidecar = setup.data_dir(folder.path()).spawn();
        sidecar.unready().await;
        assert!(sidecar.ask(&["export"]).await == expected, "{sample}");
        assert_eq!(reported(folder.path())[0]["id"], "id-555");
        sidecar.ask(&["cancel", "--id", "id-556"]).await;
    }
}

#[tokio::test]
async fn the_bytes_of_a_commit_that_never_finished_are_logged() {
    let mut rig = rig_with([named("kept")]).await;
    rig.schedule([named("torn")]).await;
    rig.sidecar.kill();
    // After a power cut, nothing says that this commit was synced.
    let folder = &rig.sidecar.setup.data_dir;
    let _ = fs::remove_file(folder.join("journal.end"));
    for name in ["journal.0", "journal.1"] {
        let mut bytes = fs::read(folder.join(name)).unwrap();
        if let Some(at) = memchr::memmem::find(&bytes, b"<torn>") {
            bytes[at..].fill(0);
            fs::write(folder.join(name), bytes).unwrap();
        }
    }
    rig.sidecar.restart().await;
    let log = rig.sidecar.logs();
    assert!(log.contains("discarded the end of the journal"), "{log}");
}
