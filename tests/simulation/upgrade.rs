//! The upgrade of a store of format 1, with a fault at each of its steps.

use std::process::Command;

use fastrand::Rng;
use redb::StorageBackend;
use xdelay::store::local::{self, Engine};
use xdelay::store::{Key, Stored};

use crate::disk::{Disk, Fault};
use crate::reads::everything;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/1.tar.gz");

type Files = [Vec<u8>; 3];

#[test]
fn an_upgrade_that_breaks_off_at_any_step_is_finished_by_the_next_start() {
    let files = archived();
    let expected = start(&disk_with(&files, 0)).unwrap();
    assert_eq!(expected.len(), 1009);
    for fault in [Fault::PowerCut, Fault::Kill, Fault::WriteError] {
        let strikes = |&step: &usize| {
            let disk = disk_with(&files, step as u64);
            disk.plan(Some((fault, step)));
            let _ = start(&disk);
            disk.plan(None);
            let struck = disk.recover().is_some();
            assert!(start(&disk).unwrap() == expected, "{fault:?} at {step}");
            struck
        };
        let steps = (0..).take_while(strikes).count();
        assert!(steps > 20, "only {steps} steps");
    }
}

#[test]
fn a_damaged_wheel_is_refused_and_left_as_it_is() {
    let mut files = archived();
    // The tables have the first of the archive's due times in this form only in the wheel.
    let due = 7_000_000_000_000u64.to_be_bytes();
    for place in Vec::from_iter(memchr::memmem::find_iter(&files[0], &due)) {
        files[0][place + 7] ^= 1;
    }
    let disk = disk_with(&files, 0);
    let before = disk.fingerprint();
    assert!(matches!(start(&disk), Err(local::Fault::Damaged(_))));
    assert_eq!(disk.fingerprint(), before);
}

fn archived() -> Files {
    ["store.redb", "journal.0", "journal.1"].map(|name| {
        let tar = Command::new("tar").args(["-xzOf", ARCHIVE, name]).output();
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

/// Gives the messages as the wheel lists them, once some have been found by receipt too.
fn start(disk: &Disk) -> Result<Vec<Stored>, local::Fault> {
    let journals = [1, 2].map(|number| Box::new(disk.file(number)) as _);
    let engine = Engine::open(disk.file(0), journals, 0)?;
    let messages = engine.list(&everything())?.messages;
    for stored in messages.iter().step_by(100) {
        assert!(engine.find(&Key::Receipt(stored.receipt))?.as_ref() == Some(stored));
    }
    Ok(messages)
}
