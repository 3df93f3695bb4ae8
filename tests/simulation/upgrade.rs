//! The upgrade of a data folder of format 2, with a fault at each of its steps.

use std::process::Command;

use fastrand::Rng;
use redb::StorageBackend;
use xdelay::store::local::{self, Engine};
use xdelay::store::{MessageKey, SettingKind, Stored};

use crate::disk::{Disk, Fault};
use crate::reads::everything;

const SAMPLE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/formats/folder-2-killed.tar.gz"
);

type Files = [Vec<u8>; 3];

#[test]
fn an_upgrade_that_breaks_off_at_any_step_is_finished_by_a_later_start() {
    let files = sample();
    let expected = messages(&start(&disk_with(&files, 0), 0).unwrap());
    assert_eq!(expected.len(), 1009);
    for fault in [Fault::PowerCut, Fault::Kill, Fault::WriteError] {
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
            struck
        };
        let steps = (0..).take_while(strikes).count();
        assert!(steps > 40, "only {steps} steps");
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

fn sample() -> Files {
    ["store.redb", "journal.0", "journal.1"].map(|name| {
        let tar = Command::new("tar").args(["-xzOf", SAMPLE, name]).output();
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

/// Gives the messages as the wheel lists them, once some have been found in every other way too.
fn messages(engine: &Engine) -> Vec<Stored> {
    let settings = [SettingKind::Mark, SettingKind::Front, SettingKind::Pause];
    assert_eq!(settings.map(|it| engine.settings.all(it).len()), [1, 1, 2]);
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
