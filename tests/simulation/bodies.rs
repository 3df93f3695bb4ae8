//! These tests count the bytes that the store reads and writes when it lists or moves a large
//! message.

use bytes::Bytes;
use fastrand::Rng;
use xdelay::message::Target;
use xdelay::store::local::Engine;
use xdelay::store::{ClaimRequest, Command, Loaded, Record, Stored};

use crate::disk::{Disk, Transferred};
use crate::reads::everything;

const BODY_BYTES: usize = 1 << 20;
/// This many bodies overfill redb's cache, which could otherwise hide their reads.
const COUNT: u8 = 20;
/// A body's pieces are of 256 KiB, so all the messages together may not touch even one of them.
const LIMIT_BYTES: usize = 128 << 10;

fn start(disk: &Disk) -> Engine {
    let journals = [1, 2].map(|number| Box::new(disk.file(number)) as _);
    Engine::open(disk.file(0), journals, 1, 1).unwrap()
}

pub fn checkpoint(engine: &Engine) -> Result<(), xdelay::store::local::Error> {
    engine.checkpoint()?;
    engine.freeze()?;
    engine.checkpoint()
}

fn body(number: u8) -> Bytes {
    vec![number; BODY_BYTES].into()
}

/// Starts a store with large messages. Message `n` is due at `n`, and has the body of that number.
fn filled() -> (Disk, Engine) {
    let disk = Disk::new(Rng::with_seed(0));
    let engine = start(&disk);
    let schedule = |number: u8| Command::Schedule {
        record: Record {
            target: Target::new("/", ""),
            due_ms: number.into(),
            id: Some(vec![number].into()),
            envelope: "first".into(),
        },
        body: body(number),
        keep_existing: false,
        receipt: None,
    };
    engine.commit((0..COUNT).map(schedule)).unwrap();
    (disk, engine)
}

/// Returns a restarted store that has its messages in the tables.
fn restarted() -> (Disk, Engine) {
    let (disk, engine) = filled();
    checkpoint(&engine).unwrap();
    drop(engine);
    let engine = start(&disk);
    (disk, engine)
}

fn list(engine: &Engine) -> Vec<Stored> {
    engine.list(&everything()).unwrap().messages
}

fn claim_all(engine: &Engine) -> Vec<Loaded> {
    let claim = ClaimRequest {
        target: Target::new("/", ""),
        now_ms: 1000,
        max_messages: usize::MAX,
        max_bytes: usize::MAX,
    };
    engine.renew_lease(claim.now_ms).unwrap();
    engine.claim(&claim).unwrap().unwrap().messages
}

fn assert_all_released_at(engine: &Engine, due_ms: u64) {
    let claimed = claim_all(engine).into_iter();
    let claimed = claimed.map(|it| (it.stored.record.due_ms, it.body));
    assert!(claimed.eq((0..COUNT).map(|number| (due_ms, body(number)))));
}

fn reschedule_all(engine: &Engine, due_ms: u64) {
    let receipts = list(engine).into_iter().map(|it| it.receipt);
    let commands = receipts.map(|receipt| Command::Reschedule { receipt, due_ms });
    engine.commit(commands).unwrap();
}

#[track_caller]
fn assert_no_body(bytes: Transferred) {
    assert!(bytes.read.max(bytes.written) < LIMIT_BYTES, "{bytes:?}");
}

#[test]
fn a_listing_reads_no_body() {
    let (disk, engine) = restarted();
    let mut listed = Vec::new();
    assert_no_body(disk.measure(|| listed = list(&engine)));
    assert!(
        listed
            .iter()
            .map(|it| it.body_bytes)
            .eq([BODY_BYTES; COUNT as usize])
    );
    let loads = disk.measure(|| listed.iter().for_each(|it| drop(engine.load(it.receipt))));
    assert!(loads.read >= BODY_BYTES, "{loads:?}");
}

#[test]
fn a_reschedule_and_its_checkpoint_neither_read_nor_write_the_body() {
    let (disk, engine) = restarted();
    assert_no_body(disk.measure(|| {
        reschedule_all(&engine, 500);
        checkpoint(&engine).unwrap();
    }));
    assert_all_released_at(&engine, 500);
}

#[test]
fn a_retry_and_its_checkpoint_neither_read_nor_write_the_body() {
    let (disk, engine) = restarted();
    let defer = |Loaded { stored, .. }| Command::Defer {
        sequence: stored.sequence,
        record: Record {
            due_ms: 500,
            envelope: "second".into(),
            ..stored.record
        },
        in_doubt: false,
    };
    let claimed = claim_all(&engine);
    assert_no_body(disk.measure(|| {
        engine.commit(claimed.into_iter().map(defer)).unwrap();
        checkpoint(&engine).unwrap();
    }));
    assert!(
        list(&engine)
            .iter()
            .all(|it| it.record.envelope == "second")
    );
    assert_all_released_at(&engine, 500);
}

#[test]
fn a_body_that_only_the_journal_has_is_not_written_again_when_its_message_moves() {
    let (disk, engine) = filled();
    assert_no_body(disk.measure(|| reschedule_all(&engine, 500)));
    drop(engine);
    assert_all_released_at(&start(&disk), 500);
}
