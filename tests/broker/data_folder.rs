//! These tests run a sidecar whose data folder is full, damaged, or much larger than its content.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use lapin::types::AMQPValue;
use tempfile::TempDir;
use xdelay::message::Target;
use xdelay::store::local::Local;
use xdelay::store::{Backend, Command, Outcome, Record};
use xdelay::telemetry::Metrics;

use crate::support::*;

const MEGABYTE: usize = 1 << 20;

/// A small disk is a file system in memory, mounted in a namespace that needs no privilege.
struct SmallDisk {
    path: PathBuf,
    _holder: Process,
    _dir: TempDir,
}

impl SmallDisk {
    async fn new(size: &str) -> Self {
        let dir = scratch_dir();
        let point = dir.path().join("disk");
        fs::create_dir(&point).unwrap();
        let script = r#"mount -t tmpfs -o "size=$1" tmpfs "$2" && echo $$ && exec sleep infinity"#;
        let mut command = std::process::Command::new("unshare");
        command.args(["-rm", "sh", "-c", script, "sh", size]);
        let holder = Process::spawn(command.arg(&point), &dir.path().join("log"));
        eventually("the mount", async || holder.log().ends_with('\n')).await;
        let id: u32 = holder.log().trim().parse().unwrap();
        Self {
            path: format!("/proc/{id}/root{}", point.display()).into(),
            _holder: holder,
            _dir: dir,
        }
    }

    /// Takes all the free space, until the file is dropped.
    fn fill(&self) -> File {
        let mut file = tempfile::tempfile_in(&self.path).unwrap();
        while file.write_all(&vec![1; MEGABYTE]).is_ok() {}
        file
    }

    async fn rig(&self) -> Rig {
        let vhost = Vhost::new().await;
        Rig::start(&vhost, Sidecar::on(&vhost).data_dir(&self.path)).await
    }
}

fn large(n: usize) -> Message {
    let number = AMQPValue::LongLongInt(n as i64);
    let message = Message::to("q").header("number", number);
    message.body(vec![n as u8; MEGABYTE])
}

async fn assert_large_ones(rig: &mut Rig, count: usize) {
    for n in 0..count {
        let arrival = rig.inbox.next().await;
        let number = AMQPValue::LongLongInt(n as i64);
        assert_eq!(arrival.header("number"), Some(&number));
        assert!(arrival.body == vec![n as u8; MEGABYTE]);
    }
}

pub fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let paths = paths.filter(|path| !path.ends_with("reserve"));
    paths
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

#[tokio::test]
async fn a_full_store_leaves_messages_with_the_broker_until_releases_make_room() {
    let mut rig = Rig::with(&["--max-store-bytes", "2MB"]).await;
    let due = now_ms() + 4_000;
    rig.schedule((0..3).map(|n| large(n).until(due))).await;
    rig.sidecar.await_log("the store is full").await;
    assert_eq!(rig.sidecar.get("/readyz").await.status, 200);
    rig.client
        .send_all((3..6).map(|n| large(n).until(due)))
        .await;
    assert_large_ones(&mut rig, 6).await;
    rig.sidecar.await_log("the store has room again").await;
}

#[tokio::test]
async fn on_a_disk_that_another_program_fills_releases_go_on_and_intake_resumes() {
    let disk = SmallDisk::new("400m").await;
    let mut rig = disk.rig().await;
    let due = now_ms() + 5_000;
    rig.schedule((0..10).map(|n| large(n).until(due))).await;

    let filler = disk.fill();
    // A stop and a start need disk space too.
    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar.restart().await;
    rig.sidecar.await_log("the store is full").await;
    rig.client.send(Message::to("q").body("waited")).await;
    assert_large_ones(&mut rig, 10).await;
    rig.await_pending(0).await;
    assert_eq!(rig.sidecar.metric("xdelay_accepted_total").await, 0.0);

    drop(filler);
    assert_eq!(rig.inbox.next().await.text(), "waited");
}

#[tokio::test]
async fn on_a_full_disk_a_backlog_can_lose_a_message_from_every_page() {
    const COUNT: usize = 80_000;
    let disk = SmallDisk::new("600m").await;
    let timer = Metrics::default().commit_seconds;
    let store = Local::open(&disk.path, None, timer).unwrap();
    let schedule = Command::Schedule {
        record: Record {
            target: Target::new("/", ""),
            due_ms: 0,
            id: None,
            envelope: Default::default(),
        },
        body: vec![0; 1900].into(),
        keep_existing: false,
        receipt: None,
    };
    let mut purges = Vec::new();
    for _ in 0..COUNT / 1000 {
        let stored = store.submit(vec![schedule.clone(); 1000]).await.unwrap();
        purges.extend(stored.into_iter().step_by(2).map(|outcome| match outcome {
            Outcome::Stored(receipt) => Command::Purge(receipt),
            other => panic!("{other:?}"),
        }));
    }
    // An export makes a checkpoint.
    let count = || store.export().map(|it| it.unwrap().len()).collect();
    let _: Vec<usize> = count().await;
    let _filler = disk.fill();
    for purges in purges.chunks(500) {
        store.submit(purges.into()).await.unwrap();
    }
    assert_eq!(count().await.into_iter().sum::<usize>(), COUNT / 2);
}

#[tokio::test]
async fn a_backlog_larger_than_the_disk_passes_through_and_gives_its_room_back() {
    const COUNT: usize = 100;
    let disk = SmallDisk::new("380m").await;
    let mut rig = disk.rig().await;
    let kept = Message::to("q").delay(HOUR_MS);
    rig.schedule([kept]).await;
    let due = now_ms() + 10_000;
    let backlog = (0..COUNT).map(|n| large(n).until(due));
    rig.client.send_all(backlog).await;
    assert_large_ones(&mut rig, COUNT).await;

    let tables = disk.path.join("store.redb");
    let small = async || fs::metadata(&tables).unwrap().blocks() * 512 < 33 * MEGABYTE as u64;
    eventually("the file to shrink", small).await;
    rig.sidecar.restart().await;
    rig.assert_idle().await;
    rig.await_pending(1).await;
}

#[tokio::test]
async fn a_store_that_is_newer_or_past_repair_is_refused_and_left_as_it_is() {
    let mut rig = Rig::local(&[]).await;
    // These messages cause a checkpoint. The next two commits are then only in the journal.
    rig.schedule((0..15).map(|n| large(n).delay(HOUR_MS))).await;
    for body in ["first in the journal", "second in the journal"] {
        let message = Message::to("q").delay(HOUR_MS).body(body);
        rig.schedule([message]).await;
    }
    rig.sidecar.kill();
    let folder = rig.sidecar.setup.data_dir.clone();
    let sound = contents(&folder);

    let flip = |bytes: &mut Vec<u8>| {
        let found = memchr::memmem::find(bytes, b"first in the journal");
        found.inspect(|&at| bytes[at] ^= 0b11);
    };
    type Harm<'a> = &'a dyn Fn(&mut Vec<u8>);
    let cases: [(&str, Harm<'_>, &str); 5] = [
        ("format", &|it| *it = b"999\n".into(), "a later xdelay"),
        ("journal", &flip, "damaged"),
        ("journal", &Vec::clear, "damaged"),
        ("store", &Vec::clear, "damaged"),
        ("store", &|it| it.truncate(4096), "damaged"),
    ];
    for (stem, harm, expected) in cases {
        let mut harmed = sound.clone();
        for (path, bytes) in &mut harmed {
            if path.file_stem().unwrap() == stem {
                harm(bytes);
            }
            fs::write(path, bytes).unwrap();
        }
        let mut sidecar = Sidecar::on(&rig.vhost).data_dir(&folder).spawn();
        assert!(!sidecar.process.exited().await.success());
        let log = sidecar.logs();
        assert!(log.lines().count() == 1 && log.contains(expected), "{log}");
        assert!(contents(&folder) == harmed, "it changed the store: {log}");
    }
}

#[tokio::test]
async fn a_folder_opens_under_a_parent_that_cannot_be_listed() {
    let (parent, vhost) = (scratch_dir(), Vhost::new().await);
    let folder = parent.path().join("data");
    fs::create_dir(&folder).unwrap();
    // This mode is what 0711 leaves to other users. In a user namespace, it binds root too.
    let set_mode = |mode| fs::set_permissions(&parent, fs::Permissions::from_mode(mode)).unwrap();
    set_mode(0o111);
    let setup = Sidecar::on(&vhost).data_dir(folder);
    let mut rig = Rig::start(&vhost, setup.under(["unshare", "--user"])).await;
    rig.assert_idle().await;
    set_mode(0o700);
}
