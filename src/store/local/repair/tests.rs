//! These tests damage a real data folder all over. Every message has to be intact or reported, and
//! none may be wrong or come back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use fastrand::Rng;
use redb::StorageBackend;
use redb::backends::InMemoryBackend;
use serde_json::Value;
use tempfile::TempDir;

use super::super::commit::Repairer;
use super::super::deferred_writes::DeferredWrites;
use super::super::files::{FORMAT, JOURNAL_END, JOURNALS, TABLES};
use super::super::folder::Folder;
use super::super::format::Change;
use super::super::redb_layout::{HEADER_BYTES, PAGE_BYTES};
use super::super::startup::open_folder;
use super::super::tables::Tables;
use super::super::{Engine, Error, Salvaged, lookup, salvage};
use crate::clock;
use crate::message::{Receipt, Target};
use crate::store::{
    ClaimRequest, Command, ListQuery, Loaded, Mark, MessageKey, Outcome, Position, Record, Stored,
    TargetFilter,
};

const FILES: [&str; 5] = [TABLES, JOURNALS[0], JOURNALS[1], JOURNAL_END, FORMAT];
const EXCHANGES: [&str; 3] = ["a", "b", "c"];
/// A page holds no more of the sample's messages than this.
const IN_ONE_PAGE: usize = 40;

/// A sample has the files of a store that was killed, and the messages that the store held.
struct Sample {
    files: BTreeMap<&'static str, Vec<u8>>,
    /// The messages are keyed by due time, which no two share.
    pending: BTreeMap<u64, Loaded>,
}

#[derive(Clone, Debug)]
enum Harm {
    Flip(usize),
    Zero(Range<usize>),
    Scramble(Range<usize>),
}

#[derive(Clone, Debug)]
struct Case(Vec<(&'static str, Harm)>);

impl Sample {
    /// Makes a sample with ids, explicit receipts, large bodies, unused pages, and changes that
    /// only the journal has.
    fn new() -> Self {
        let (dir, mut rng) = (TempDir::new().unwrap(), Rng::with_seed(1));
        let (_, engine) = open_folder(dir.path(), None).unwrap();
        engine.commit(EXCHANGES.map(mark)).unwrap();
        let mut times = (1..).map(|number| number * 7919 % 10_007);
        for (round, count) in [120, 120, 30, 8, 8, 8].into_iter().enumerate() {
            let mut commands = Vec::from_iter((0..count).map(|number| {
                let due_ms = times.next().unwrap();
                let size = if number % 60 == 7 {
                    14_000
                } else {
                    100 + number
                };
                Command::Schedule {
                    record: Record {
                        target: Target::new("/", EXCHANGES[number % 3]),
                        due_ms,
                        id: (number % 2 == 1).then(|| due_ms.to_string().into()),
                        envelope: Default::default(),
                    },
                    body: (0..size).map(|_| rng.u8(..)).collect(),
                    keep_existing: false,
                    receipt: None,
                }
            }));
            for (number, Loaded { stored, body }) in list(&engine).unwrap().into_iter().enumerate()
            {
                let (receipt, due_ms) = (stored.receipt, times.next().unwrap());
                match number % 40 {
                    0 | 1 => commands.push(Command::Cancel(MessageKey::Receipt(receipt))),
                    2 => commands.push(Command::Reschedule { receipt, due_ms }),
                    // Some large messages have moved in the tables, some in the journal, some
                    // never.
                    _ if body.len() > PAGE_BYTES
                        && (stored.sequence + round as u64).is_multiple_of(4)
                        && round % 2 == 0 =>
                    {
                        commands.push(Command::Reschedule { receipt, due_ms });
                    }
                    _ => {}
                }
            }
            engine.commit(commands).unwrap();
            if round < 3 {
                checkpoint(&engine).unwrap();
            }
        }
        Self {
            files: read_files(dir.path()),
            pending: by_time(list(&engine).unwrap()),
        }
    }

    /// Returns the used part of every page that has any content.
    fn pages(&self, file: &str) -> Vec<Range<usize>> {
        let pages = self.files[file].chunks(PAGE_BYTES).enumerate();
        let used = pages.filter(|(_, page)| page.iter().any(|byte| *byte != 0));
        let used_part = |(index, page): (usize, &[u8])| {
            let length = page.iter().rposition(|byte| *byte != 0).unwrap() + 1;
            index * PAGE_BYTES..index * PAGE_BYTES + length
        };
        used.map(used_part).collect()
    }

    fn unpack(&self) -> TempDir {
        let dir = TempDir::new().unwrap();
        for (name, bytes) in &self.files {
            fs::write(dir.path().join(name), bytes).unwrap();
        }
        dir
    }

    /// Salvages a damaged copy, and then starts it. Returns the number of messages that the start
    /// has lost, or `None` if the start was refused.
    fn try_at_rest(&self, case: &Case) -> Option<usize> {
        let dir = self.unpack();
        case.inflict(dir.path());
        let harmed = read_files(dir.path());
        self.check_salvage(dir.path(), case);
        assert!(read_files(dir.path()) == harmed, "{case:?}");
        match open_folder(dir.path(), None) {
            Ok((_, engine)) => self.check_store(&engine, dir.path(), case).ok(),
            Err(error) => {
                assert!(error.to_string().contains("xdelay salvage"), "{case:?}");
                assert!(read_files(dir.path()) == harmed, "{case:?}: {error}");
                None
            }
        }
    }

    /// Damages a running store. Returns the number of messages that the store has lost.
    fn try_running(&self, case: &Case) -> usize {
        let dir = self.unpack();
        let (_, engine) = open_folder(dir.path(), None).unwrap();
        case.inflict(dir.path());
        let outcome = self.check_store(&engine, dir.path(), case);
        outcome.unwrap_or_else(|error| panic!("{case:?}: {error}"))
    }

    fn check_salvage(&self, folder: &Path, case: &Case) {
        let (mut found, mut losses, mut marks) = (Vec::new(), Vec::new(), 0);
        let keep = |salvaged| {
            match salvaged {
                Salvaged::Setting(..) => marks += 1,
                Salvaged::Message(stored) => found.push(stored),
                Salvaged::Loss(loss) => losses.push(serde_json::to_value(loss).unwrap()),
            }
            Ok(())
        };
        salvage(folder, keep).unwrap();
        let is_vague = losses
            .iter()
            .any(|it| it["due"].is_null() && it["receipt"].is_null());
        assert!(marks == EXCHANGES.len() || is_vague, "{case:?}");
        if !is_vague {
            self.check_messages(found, &losses, case);
            return;
        }
        // A message that has left may come back, but only in doubt. Nothing else may differ.
        for Loaded { stored, body } in found {
            match self.pending.get(&stored.record.due_ms) {
                Some(known) => assert!(
                    known.stored.record == stored.record && known.body == body,
                    "{case:?}"
                ),
                None => assert!(stored.in_doubt, "{case:?}"),
            }
        }
    }

    /// Uses the store in every way, each of which comes first in some cases, and empties it.
    fn check_store(&self, engine: &Engine, folder: &Path, case: &Case) -> Result<usize, Error> {
        let export = || {
            let mut all = Vec::new();
            checkpoint(engine)?;
            let keep = |batch| {
                all.extend(batch);
                true
            };
            engine.export(keep).map(|()| all)
        };
        let claim = |exchange| {
            let claim = ClaimRequest {
                target: Target::new("/", exchange),
                now_ms: u32::MAX.into(),
                max_messages: usize::MAX,
                max_bytes: usize::MAX,
            };
            engine.renew_lease(claim.now_ms)?;
            engine.with_repair(|| Ok(engine.claim(&claim)?.unwrap().messages))
        };
        let keep = |Loaded { stored, body }: &Loaded| Command::Restore {
            body: body.clone(),
            record: stored.record.clone(),
            receipt: stored.receipt,
            in_doubt: false,
        };
        match format!("{case:?}").bytes().map(usize::from).sum::<usize>() % 4 {
            0 => drop(export()?),
            1 => {
                let claimed = EXCHANGES
                    .map(claim)
                    .into_iter()
                    .collect::<Result<Vec<_>, _>>()?;
                engine.commit(claimed.concat().iter().map(|it| Command::Unclaim {
                    sequence: it.stored.sequence,
                    in_doubt: false,
                }))?;
            }
            2 => {
                // The commit looks each message up. It restores any that were lost, so those are
                // purged again.
                for outcome in engine.commit(self.pending.values().map(keep))? {
                    if let Outcome::Stored(receipt) = outcome {
                        engine.commit([Command::Purge(receipt)])?;
                    }
                }
            }
            _ => {}
        }
        let listed = list(engine)?;
        assert!(by_time(export()?) == by_time(listed.clone()), "{case:?}");
        assert_eq!(engine.totals().0, listed.len() as u64, "{case:?}");
        assert_eq!(engine.config.settings::<Mark>().len(), EXCHANGES.len());
        for Loaded { stored, .. } in &listed {
            let key = stored
                .record
                .key()
                .unwrap_or(MessageKey::Receipt(stored.receipt));
            let found = engine.with_repair(|| engine.find(&key))?;
            assert!(found.as_ref() == Some(stored), "{case:?}");
        }
        engine.commit(
            listed
                .iter()
                .map(|it| Command::Cancel(MessageKey::Receipt(it.stored.receipt))),
        )?;
        assert!(
            export()?.is_empty() && engine.totals() == (0, 0),
            "{case:?}"
        );
        Ok(self.check_messages(listed, &reported(folder), case))
    }

    /// Checks that each message is found or reported. Returns the number that are missing.
    fn check_messages(&self, found: Vec<Loaded>, losses: &[Value], case: &Case) -> usize {
        let mut missing = self.pending.clone();
        for loaded in found {
            assert!(
                missing.remove(&loaded.stored.record.due_ms) == Some(loaded),
                "{case:?}"
            );
        }
        assert_eq!(losses.len(), missing.len(), "{case:?}: {losses:?}");
        for (due_ms, Loaded { stored, .. }) in &missing {
            let loss = losses.iter().find(|it| it["due"] == clock::format(*due_ms));
            let loss = loss.unwrap_or_else(|| panic!("{case:?}: {due_ms} is not reported"));
            assert_eq!(loss["exchange"], *stored.record.target.exchange, "{case:?}");
            let Receipt { number, .. } = stored.receipt;
            let is_named = loss["receipt"] == stored.receipt.to_string();
            assert!(is_named || number != stored.sequence, "{case:?}");
        }
        missing.len()
    }
}

impl Case {
    fn of(file: &'static str, harm: Harm) -> Self {
        Self(vec![(file, harm)])
    }

    fn inflict(&self, folder: &Path) {
        for (name, harm) in &self.0 {
            let path = folder.join(name);
            let file = File::options().read(true).write(true).open(path).unwrap();
            let range = match harm {
                Harm::Flip(bit) => bit / 8..bit / 8 + 1,
                Harm::Zero(range) | Harm::Scramble(range) => range.clone(),
            };
            let mut bytes = vec![0; range.len()];
            file.read_exact_at(&mut bytes, range.start as u64).unwrap();
            match harm {
                Harm::Flip(bit) => bytes[0] ^= 1 << (bit % 8),
                Harm::Zero(_) => bytes.fill(0),
                Harm::Scramble(_) => Rng::with_seed(range.start as u64).fill(&mut bytes),
            }
            file.write_all_at(&bytes, range.start as u64).unwrap();
        }
    }
}

fn mark(exchange: &str) -> Command {
    let routing_type = "topic".into();
    Command::set(&Target::new("/", exchange), Mark { routing_type })
}

fn checkpoint(engine: &Engine) -> Result<(), Error> {
    engine.with_repair(|| engine.checkpoint())?;
    engine.freeze()?;
    engine.with_repair(|| engine.checkpoint())
}

fn repair(engine: &Engine) {
    engine
        .repair(Error::Damaged("a test"), engine.file_number(), &mut 0)
        .unwrap();
}

fn list(engine: &Engine) -> Result<Vec<Loaded>, Error> {
    let query = ListQuery {
        targets: TargetFilter::default(),
        from: Position::default(),
        until_ms: u64::MAX,
        max_messages: 1 << 20,
        max_bytes: usize::MAX,
    };
    engine.with_repair(|| {
        let load = |it: &Stored| Ok(engine.load(it.receipt)?.unwrap());
        engine.list(&query)?.messages.iter().map(load).collect()
    })
}

fn by_time(messages: Vec<Loaded>) -> BTreeMap<u64, Loaded> {
    messages
        .into_iter()
        .map(|it| (it.stored.record.due_ms, it))
        .collect()
}

fn read_files(folder: &Path) -> BTreeMap<&'static str, Vec<u8>> {
    FILES
        .map(|name| (name, fs::read(folder.join(name)).unwrap()))
        .into()
}

fn reported(folder: &Path) -> Vec<Value> {
    let files = fs::read_dir(folder.join("damaged")).into_iter().flatten();
    let paths = files.map(|it| it.unwrap().path());
    let lists = paths.filter(|path| path.extension().is_some_and(|it| it == "jsonl"));
    let text = String::from_iter(lists.map(|path| fs::read_to_string(path).unwrap()));
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn one_flipped_bit_anywhere_costs_no_message() {
    let (sample, mut rng) = (Sample::new(), Rng::with_seed(2));
    for file in [TABLES, JOURNALS[0], JOURNALS[1], JOURNAL_END] {
        for (index, page) in sample.pages(file).into_iter().enumerate() {
            // A page's structure is at its start.
            let end = [page.end, page.end.min(page.start + 24)][index % 2];
            let case = Case::of(file, Harm::Flip(rng.usize(8 * page.start..8 * end)));
            assert_eq!(sample.try_at_rest(&case), Some(0), "{case:?}");
        }
    }
}

#[test]
fn a_flipped_bit_in_the_header_of_the_tables_costs_no_message() {
    let sample = Sample::new();
    // The flags and sizes have no checksum, unlike the two commits behind them.
    let bits = (72..76).chain((0..256).step_by(7));
    for bit in bits.chain((512..8 * HEADER_BYTES).step_by(128)) {
        let case = Case::of(TABLES, Harm::Flip(bit));
        assert_eq!(sample.try_at_rest(&case), Some(0), "{case:?}");
    }
}

#[test]
fn a_zeroed_page_of_the_tables_costs_at_most_its_own_messages() {
    let (sample, mut total) = (Sample::new(), 0);
    for page in sample.pages(TABLES) {
        let case = Case::of(TABLES, Harm::Zero(page));
        let lost = sample.try_at_rest(&case);
        assert!(lost.is_some_and(|it| it <= IN_ONE_PAGE), "{case:?}");
        total += lost.unwrap();
    }
    assert!(total > 0);
}

#[test]
fn a_running_store_gets_past_damage_in_any_page() {
    let (sample, mut rng) = (Sample::new(), Rng::with_seed(3));
    let mut total = 0;
    for page in sample.pages(TABLES) {
        let start = rng.usize(page.clone());
        let scramble = Harm::Scramble(start..page.end.min(start + 64));
        let other = rng.choice([scramble, Harm::Flip(8 * start)]).unwrap();
        for harm in [Harm::Zero(page), other] {
            let case = Case::of(TABLES, harm);
            let lost = sample.try_running(&case);
            assert!(lost <= IN_ONE_PAGE, "{case:?}");
            total += lost;
        }
    }
    assert!(total > 0);
}

#[test]
fn a_zeroed_page_of_the_current_journal_is_never_passed_over() {
    let (sample, mut refused) = (Sample::new(), 0);
    for file in JOURNALS {
        for page in sample.pages(file) {
            let lost = sample.try_at_rest(&Case::of(file, Harm::Zero(page)));
            assert_eq!(lost.unwrap_or(0), 0);
            refused += usize::from(lost.is_none());
        }
    }
    assert!(refused > 3);
}

#[test]
fn damage_in_many_places_brings_nothing_back_unmarked() {
    let (sample, mut rng) = (Sample::new(), Rng::with_seed(4));
    let pages = sample.pages(TABLES);
    let outcomes = (0..40).map(|round| {
        let hit = rng.choose_multiple(pages.iter().cloned(), 2 + round);
        let case = Case(Vec::from_iter(
            hit.into_iter().map(|it| (TABLES, Harm::Zero(it))),
        ));
        sample.try_at_rest(&case)
    });
    let outcomes = Vec::from_iter(outcomes);
    assert!(outcomes.contains(&None) && outcomes.iter().any(|it| *it > Some(0)));
}

#[test]
fn damage_within_one_body_costs_that_message_alone_and_its_bytes_are_kept() {
    let sample = Sample::new();
    let mut tried = 0;
    for Loaded { stored, body } in sample
        .pending
        .values()
        .filter(|it| it.stored.sequence % 7 == 0 || it.body.len() > PAGE_BYTES)
    {
        let (start, end) = body.split_at(50);
        let places = memchr::memmem::find_iter(&sample.files[TABLES], start);
        let case = Case(Vec::from_iter(
            places.map(|at| (TABLES, Harm::Zero(at..at + 8))),
        ));
        let dir = sample.unpack();
        case.inflict(dir.path());
        let (_, engine) = open_folder(dir.path(), None).unwrap();
        let lost = sample.check_store(&engine, dir.path(), &case).unwrap();
        // The journal has the newest messages.
        assert!(lost <= 1, "{case:?}");
        for loss in reported(dir.path()) {
            let bytes = STANDARD.decode(loss["bytes_base64"].as_str().unwrap());
            assert!(bytes.unwrap().ends_with(end));
            assert_eq!(loss["receipt"], stored.receipt.to_string());
            tried += 1;
        }
    }
    assert!(tried > 10, "{tried}");
}

#[test]
fn a_repair_of_several_memtables_leaves_no_trace_of_a_row_that_is_wholly_gone() {
    let dir = TempDir::new().unwrap();
    let (folder, engine) = open_folder(dir.path(), None).unwrap();
    // The messages fit one slot of the wheel. Only the first has its body in its row, which leaves
    // space for one more row in that page.
    let count = 1000;
    let body = |number: usize| match number {
        0 => "first".repeat(800),
        _ => "-".repeat(2 * super::MEMTABLE_BYTES / count),
    };
    let schedule = |number| Command::Schedule {
        record: Record {
            target: Target::new("/", "a"),
            due_ms: number as u64,
            id: None,
            envelope: Default::default(),
        },
        body: body(number).into(),
        keep_existing: false,
        receipt: None,
    };
    engine.commit((0..count).map(schedule)).unwrap();
    checkpoint(&engine).unwrap();
    let tables = fs::read(folder.tables_path()).unwrap();
    let pages = memchr::memmem::find_iter(&tables, body(0).as_bytes())
        .map(|at| at / PAGE_BYTES * PAGE_BYTES)
        .map(|at| (TABLES, Harm::Zero(at..at + PAGE_BYTES)))
        .collect();
    Case(pages).inflict(dir.path());

    repair(&engine);
    engine.commit([]).unwrap();
    checkpoint(&engine).unwrap();
    let left = list(&engine).unwrap();
    assert_eq!((left.len(), reported(dir.path()).len()), (count - 2, 2));
    assert_eq!(engine.totals().0, left.len() as u64);
    let cancel = |it: &Loaded| Command::Cancel(MessageKey::Receipt(it.stored.receipt));
    engine.commit(left.iter().map(cancel)).unwrap();
    checkpoint(&engine).unwrap();
    assert!(list(&engine).unwrap().is_empty() && engine.totals() == (0, 0));
}

#[test]
fn a_mostly_empty_store_shrinks_past_damage() {
    let sample = Sample::new();
    let dir = sample.unpack();
    let (folder, engine) = open_folder(dir.path(), None).unwrap();
    let large = Command::Schedule {
        record: Record {
            target: Target::new("/", "large"),
            due_ms: 0,
            id: Some("large".into()),
            envelope: Default::default(),
        },
        body: vec![7; 34 << 20].into(),
        keep_existing: false,
        receipt: None,
    };
    let [Outcome::Stored(receipt)] = engine.commit([large]).unwrap()[..] else {
        panic!("it is not stored")
    };
    checkpoint(&engine).unwrap();
    engine.commit([Command::Purge(receipt)]).unwrap();
    checkpoint(&engine).unwrap();

    let body = &sample.pending.values().next().unwrap().body[..50];
    let tables = fs::read(folder.tables_path()).unwrap();
    let places = memchr::memmem::find_iter(&tables, body);
    let case = Case(Vec::from_iter(
        places.map(|at| (TABLES, Harm::Zero(at..at + 8))),
    ));
    case.inflict(dir.path());
    assert!(
        engine
            .with_repair(|| engine.shrink(&folder, |_| true))
            .unwrap()
    );
    assert_eq!(reported(dir.path()).len(), 1);
    assert!(fs::metadata(folder.tables_path()).unwrap().len() < 8 << 20);
    assert_eq!(sample.check_store(&engine, dir.path(), &case).unwrap(), 1);
}

#[test]
fn a_repair_takes_a_checkpoint_that_failed_after_its_commit() {
    let sample = Sample::new();
    let dir = sample.unpack();
    let (folder, engine) = open_folder(dir.path(), None).unwrap();
    engine.freeze().unwrap();
    let (before, bytes) = (
        InMemoryBackend::new(),
        fs::read(folder.tables_path()).unwrap(),
    );
    before.set_len(bytes.len() as u64).unwrap();
    before.write(0, &bytes).unwrap();
    // The file gets the checkpoint, and the engine is left with tables that do not know of it.
    let frozen = engine.state.lock().frozen.clone().unwrap();
    let replaced = engine.replace_tables(|tables| {
        tables.write(&frozen.0, &frozen.1)?;
        Ok(Some((Tables::open(before, || unreachable!())?.0, None)))
    });
    assert!(replaced.unwrap());
    repair(&engine);
    assert!(!engine.is_frozen());
    let lost = sample.check_store(&engine, dir.path(), &Case(Vec::new()));
    assert_eq!(lost.unwrap(), 0);
}

#[test]
fn a_repair_commits_nothing_after_a_failed_commit() {
    let files = [(); 2].map(|()| DeferredWrites::new(InMemoryBackend::new()));
    files.iter().for_each(|file| file.apply().unwrap());
    let journals = files.clone().map(|file| Box::new(file) as _);
    let engine = Engine::open(InMemoryBackend::new(), journals, 1, 1).unwrap();
    let resize = |length| files.iter().for_each(|file| file.set_len(length).unwrap());
    resize(0);
    let cause = engine.commit([mark("a")]).unwrap_err().to_string();
    resize(1 << 20);
    for outcome in [engine.remove_lost(), engine.freeze(), engine.end_lease()] {
        assert_eq!(outcome.unwrap_err().to_string(), cause);
    }
}

#[test]
fn a_repair_keeps_a_setting_that_has_the_form_of_an_account() {
    let dir = TempDir::new().unwrap();
    let (folder, engine) = open_folder(dir.path(), None).unwrap();
    let routing_type = vec![0, 0, 1, 1].into();
    let set = Command::set(&Target::new("stage", ""), Mark { routing_type });
    engine.commit([set]).unwrap();
    checkpoint(&engine).unwrap();
    repair(&engine);
    drop((folder, engine));
    let (_, engine) = open_folder(dir.path(), None).unwrap();
    assert_eq!(engine.config.settings::<Mark>().len(), 1);
    assert_eq!(engine.totals(), (0, 0));
}

#[test]
fn a_damaged_message_is_reported_if_a_crash_undoes_its_removal() {
    let sample = Sample::new();
    let dir = sample.unpack();
    let (folder, engine) = open_folder(dir.path(), None).unwrap();
    checkpoint(&engine).unwrap();
    let Loaded { stored, body } = sample.pending.values().next().unwrap();
    let found = lookup::find(
        &mut engine.state.lock(),
        &MessageKey::Receipt(stored.receipt),
    );
    let location = found.unwrap().unwrap().0.location(engine.seed);
    engine.state.lock().apply(Change::Remove(location)).unwrap();

    let tables = fs::read(folder.tables_path()).unwrap();
    let places = memchr::memmem::find_iter(&tables, &body[..50]);
    let case = Case(places.map(|at| (TABLES, Harm::Zero(at..at + 8))).collect());
    case.inflict(dir.path());
    repair(&engine);
    assert!(reported(dir.path()).is_empty());
    drop((folder, engine));
    let (_, engine) = open_folder(dir.path(), None).unwrap();
    // Only a claim notices the missing row, and the check of an empty case starts with claims.
    let case = Case(Vec::new());
    assert_eq!(sample.check_store(&engine, dir.path(), &case).unwrap(), 1);
}

#[test]
fn a_large_message_that_has_moved_needs_its_body_and_not_its_old_row() {
    for (spoilt, is_running) in itertools::iproduct!(["<old row>", "<body>"], [false, true]) {
        let dir = TempDir::new().unwrap();
        let (folder, engine) = open_folder(dir.path(), None).unwrap();
        let body = bytes::Bytes::from(format!("<body>{}", " ".repeat(3 * PAGE_BYTES)));
        let schedule = Command::Schedule {
            record: Record {
                target: Target::new("/", "large"),
                due_ms: 1,
                id: None,
                envelope: "<old row>".into(),
            },
            body: body.clone(),
            keep_existing: false,
            receipt: None,
        };
        let [Outcome::Stored(receipt)] = engine.commit([schedule]).unwrap()[..] else {
            panic!("it is not stored")
        };
        checkpoint(&engine).unwrap();
        let reschedule = Command::Reschedule { receipt, due_ms: 2 };
        engine.commit([reschedule]).unwrap();

        let tables = fs::read(folder.tables_path()).unwrap();
        let places = memchr::memmem::find_iter(&tables, spoilt);
        Case(places.map(|at| (TABLES, Harm::Zero(at..at + 4))).collect()).inflict(dir.path());
        let engine = if is_running {
            repair(&engine);
            engine.remove_lost().map(|()| engine).unwrap()
        } else {
            drop((engine, folder));
            let folder = Folder::open(dir.path(), None).unwrap();
            super::before_start(&folder).unwrap();
            // A crash here leaves the lost message for the next repair to find again.
            drop(folder);
            open_folder(dir.path(), None).unwrap().1
        };
        let found = Vec::from_iter(list(&engine).unwrap().into_iter().map(|it| it.body));
        let reported = reported(dir.path());
        if spoilt == "<body>" {
            assert!(found.is_empty() && engine.totals() == (0, 0));
            assert!(
                !reported.is_empty() && reported.iter().all(|it| it["due"] == clock::format(2))
            );
        } else {
            assert!(found == [body] && reported.is_empty());
            engine.commit([Command::Purge(receipt)]).unwrap();
        }
        checkpoint(&engine).unwrap();
        assert_eq!(engine.state.lock().snapshot.bodies.count().unwrap(), 0);
    }
}
