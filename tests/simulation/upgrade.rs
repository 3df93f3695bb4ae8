//! These tests upgrade a data folder of format 2, with a fault at each operation on the disk.

use fastrand::Rng;
use redb::StorageBackend;
use xdelay::message::{Envelope, Target};
use xdelay::store::local::{self, Engine};
use xdelay::store::{ClaimRequest, Command, Front, Loaded, Mark, MessageKey, Pause, Stored};

use crate::bodies::checkpoint;
use crate::disk::{Disk, Fault};
use crate::reads::everything;

const SAMPLE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/formats/folder-2-killed.tar.gz"
);

/// These messages of the sample have large bodies. The last is only in its journal.
const LARGE: [usize; 3] = [1, 501, 1001];

type Files = [Vec<u8>; 3];

#[test]
fn an_upgrade_that_breaks_off_at_any_step_is_finished_by_a_later_start() {
    let files = sample();
    let expected = messages(&start(&disk_with(&files, 0), 0).unwrap());
    assert_eq!(expected.len(), 1009);
    for fault in [
        Fault::PowerCut,
        Fault::Kill,
        Fault::WriteError,
        Fault::ReadError,
    ] {
        let strikes = |&step: &usize| {
            let disk = disk_with(&files, step as u64);
            let breaks_off = |fault, step, secret| {
                disk.plan(Some((fault, step)));
                drop(start(&disk, secret));
                disk.plan(None);
                disk.recover().is_some()
            };
            let struck = breaks_off(fault, step, 1);
            // What a kill or an error left in the cache must not be built on.
            breaks_off(Fault::PowerCut, step * 7 % 64, 2);
            let engine = start(&disk, 3).unwrap_or_else(|it| panic!("{fault:?} at {step}: {it}"));
            assert!(messages(&engine) == expected, "{fault:?} at {step}");
            move_large_messages(&engine).unwrap();
            release_large_messages(&engine);
            struck
        };
        let steps = (0..).take_while(strikes).count();
        assert!(steps > 40, "only {steps} steps");
    }
}

/// A row of format 2 holds its body, which is stored apart when the message is first rescheduled.
#[test]
fn a_large_old_row_keeps_its_body_through_a_fault_at_any_step_of_its_first_move() {
    let files = sample();
    for fault in [Fault::PowerCut, Fault::Kill, Fault::WriteError] {
        let strikes = |&step: &usize| {
            let disk = disk_with(&files, step as u64);
            let engine = start(&disk, 1).unwrap();
            disk.plan(Some((fault, step)));
            drop(move_large_messages(&engine));
            disk.plan(None);
            drop(engine);
            let struck = disk.recover().is_some();
            let engine = start(&disk, 2).unwrap_or_else(|it| panic!("{fault:?} at {step}: {it}"));
            move_large_messages(&engine).unwrap();
            release_large_messages(&engine);
            struck
        };
        let steps = (0..).take_while(strikes).count();
        assert!(steps > 10, "only {steps} steps");
    }
}

#[test]
fn a_damaged_journal_is_refused_and_nothing_is_upgraded() {
    let mut files = sample();
    files[1..].iter_mut().for_each(|journal| journal[20] ^= 1);
    let disk = disk_with(&files, 0);
    let before = disk.fingerprint();
    assert!(matches!(start(&disk, 0), Err(local::Error::Damaged(_))));
    assert_eq!(disk.fingerprint(), before);
}

fn large_body(number: usize) -> String {
    format!("body {number}").repeat(30_000)
}

/// Makes the large messages due ahead of all others, and puts their new rows in the tables.
fn move_large_messages(engine: &Engine) -> Result<(), local::Error> {
    let mut moves = Vec::new();
    for number in LARGE {
        let id = format!("id-{number}");
        let stored = engine
            .find_by_id(&Target::new("/", "orders"), id.as_bytes())?
            .remove(0);
        assert_eq!(stored.body_bytes, large_body(number).len());
        let (receipt, due_ms) = (stored.receipt, number as u64);
        moves.push(Command::Reschedule { receipt, due_ms });
    }
    engine.commit(moves)?;
    checkpoint(engine)
}

fn release_large_messages(engine: &Engine) {
    let claim = ClaimRequest {
        target: Target::new("/", "orders"),
        now_ms: 2000,
        max_messages: usize::MAX,
        max_bytes: usize::MAX,
    };
    engine.renew_lease(claim.now_ms).unwrap();
    let claimed = engine.claim(&claim).unwrap().unwrap().messages;
    assert_eq!(claimed.len(), LARGE.len());
    for (number, Loaded { stored, body }) in LARGE.into_iter().zip(claimed) {
        let envelope = Envelope::decode(&stored.record.envelope).unwrap();
        assert!(envelope.routing_key == format!("key.{number}") && body == large_body(number));
        let sequence = stored.sequence;
        engine.commit([Command::Done { sequence }]).unwrap();
    }
    let (messages, bytes) = engine.totals();
    assert!(
        messages == 1006 && bytes < 200 * messages,
        "{messages}, {bytes}"
    );
}

fn sample() -> Files {
    ["store.redb", "journal.0", "journal.1"].map(|name| {
        let tar = std::process::Command::new("tar")
            .args(["-xzOf", SAMPLE, name])
            .output();
        tar.unwrap().stdout
    })
}

fn disk_with(files: &Files, seed: u64) -> Disk {
    let disk = Disk::new(Rng::with_seed(seed));
    for (number, content) in files.iter().enumerate() {
        disk.file(number).write(0, content).unwrap();
        disk.file(number).sync_data().unwrap();
    }
    disk
}

/// Each start of a real store has a secret of its own.
fn start(disk: &Disk, secret: u64) -> Result<Engine, local::Error> {
    let journals = [1, 2].map(|number| Box::new(disk.file(number)) as _);
    Engine::open(disk.file(0), journals, 0, Rng::with_seed(secret).u128(..))
}

/// Returns the messages as the wheel lists them, after finding some of them in every other way too.
fn messages(engine: &Engine) -> Vec<Stored> {
    let config = &engine.config;
    let settings = [
        config.keys::<Mark>().count(),
        config.keys::<Front>().count(),
        config.keys::<Pause>().count(),
    ];
    assert_eq!(settings, [1, 1, 2]);
    let messages = engine.list(&everything()).unwrap().messages;
    for stored in messages.iter().step_by(50) {
        for key in [
            MessageKey::Receipt(stored.receipt),
            stored.record.key().unwrap(),
        ] {
            assert!(engine.find(&key).unwrap().as_ref() == Some(stored));
        }
        let (target, id) = (&stored.record.target, stored.record.id.as_ref().unwrap());
        assert!(engine.find_by_id(target, id).unwrap() == [stored.clone()]);
    }
    messages
}
