//! These tests change the store in the middle of a read of its disk, as another thread might.

use std::sync::Arc;

use parking_lot::Mutex;
use redb::backends::InMemoryBackend;
use redb::{BackendError, StorageBackend};

use crate::message::{Receipt, Target};
use crate::store::local::Engine;
use crate::store::local::state::TargetState;
use crate::store::{
    ClaimRequest, Command, ListQuery, MessageKey, Outcome, Position, Record, Stored, TargetFilter,
};

const MESSAGES: u64 = 2000;
const NOW_MS: u64 = 10 * MESSAGES;

type Work = Box<dyn FnMut() + Send>;

#[derive(Clone, Default)]
struct File {
    content: Arc<InMemoryBackend>,
    meanwhile: Arc<Mutex<Option<Work>>>,
}

/// A rig is a store with all its messages in the tables. Message `n` is due at `10n`.
#[derive(Clone)]
struct Rig {
    engine: Arc<Engine>,
    tables: File,
    receipts: Arc<[Receipt]>,
}

impl Rig {
    fn new() -> Self {
        let tables = File::default();
        let journals = [(); 2].map(|()| Box::new(InMemoryBackend::new()) as _);
        let engine = Arc::new(Engine::open(tables.clone(), journals, 1, 1).unwrap());
        let stored = engine.commit((0..MESSAGES).map(|number| schedule(number, 10 * number)));
        let receipts = stored.unwrap().into_iter().map(|outcome| match outcome {
            Outcome::Stored(receipt) => receipt,
            other => panic!("{other:?}"),
        });
        checkpoint(&engine);
        engine.renew_lease(NOW_MS).unwrap();
        Self {
            engine,
            tables,
            receipts: receipts.collect(),
        }
    }

    /// Runs `work` in each read of the tables that `reading` makes, but not in the reads of `work`
    /// itself.
    fn in_each_read<T>(
        &self,
        mut work: impl FnMut(&Self) + Send + 'static,
        reading: impl FnOnce(&Self) -> T,
    ) -> T {
        let (store, ran) = (self.clone(), Arc::new(Mutex::new(false)));
        let has_run = ran.clone();
        *self.tables.meanwhile.lock() = Some(Box::new(move || {
            assert!(!store.engine.state.is_locked());
            work(&store);
            *ran.lock() = true;
        }));
        let outcome = reading(self);
        self.tables.meanwhile.lock().take();
        assert!(*has_run.lock(), "nothing was read from the disk");
        outcome
    }

    fn in_first_read<T>(
        &self,
        work: impl FnOnce(&Self) + Send + 'static,
        reading: impl FnOnce(&Self) -> T,
    ) -> T {
        let mut work = Some(work);
        self.in_each_read(move |it| work.take().map_or((), |work| work(it)), reading)
    }

    fn commit(&self, command: Command) -> Outcome {
        self.engine.commit([command]).unwrap().remove(0)
    }

    /// Claims messages, and returns their due times.
    fn claim(&self, max_messages: usize) -> Vec<u64> {
        let claim = ClaimRequest {
            target: target(),
            now_ms: NOW_MS,
            max_messages,
            max_bytes: usize::MAX,
        };
        let claimed = self.engine.claim(&claim).unwrap().unwrap().messages;
        due_times(claimed.iter().map(|it| &it.stored))
    }

    fn list(&self, max_messages: usize) -> Vec<u64> {
        let query = ListQuery {
            targets: TargetFilter::default(),
            from: Position::default(),
            until_ms: u64::MAX,
            max_messages,
            max_bytes: usize::MAX,
        };
        due_times(&self.engine.list(&query).unwrap().messages)
    }

    fn find(&self, key: &MessageKey) -> Option<u64> {
        self.engine.find(key).unwrap().map(|it| it.record.due_ms)
    }
}

#[test]
fn nothing_holds_the_lock_while_it_reads_the_disk() {
    let readings: [fn(&Rig); 9] = [
        |it| assert_eq!(it.claim(2), [0, 10]),
        |it| assert_eq!(it.list(2), [0, 10]),
        |it| assert_eq!(it.find(&id(7)), Some(70)),
        |it| assert_eq!(it.find(&MessageKey::Receipt(it.receipts[7])), Some(70)),
        |it| assert_eq!(it.engine.target_stats().unwrap()[0].first_due_ms, 0),
        |it| {
            let counts = it.engine.timeline(&TargetFilter::default(), &[NOW_MS]);
            assert_eq!(counts.unwrap(), [MESSAGES]);
        },
        |it| assert!(matches!(it.commit(cancel(7)), Outcome::Removed(..))),
        |it| assert!(matches!(it.commit(schedule(7, 1)), Outcome::Stored(_))),
        |it| {
            let (receipt, due_ms) = (it.receipts[7], 1);
            let outcome = it.commit(Command::Reschedule { receipt, due_ms });
            assert_eq!(outcome, Outcome::Applied);
        },
    ];
    for reading in readings {
        Rig::new().in_each_read(|_| {}, reading);
    }
}

#[test]
fn a_cancel_is_too_late_for_a_message_that_is_claimed_while_it_reads() {
    let claim = |it: &Rig| assert_eq!(it.claim(1), [0]);
    let outcome = Rig::new().in_first_read(claim, |it| it.commit(cancel(0)));
    assert_eq!(outcome, Outcome::InDoubt);
}

#[test]
fn claims_and_lists_see_what_was_cancelled_or_added_while_they_read() {
    for (read, with_checkpoint) in itertools::iproduct!([Rig::claim, Rig::list], [false, true]) {
        let change = move |it: &Rig| {
            assert!(matches!(it.commit(cancel(0)), Outcome::Removed(..)));
            it.commit(schedule(MESSAGES, 15));
            with_checkpoint.then(|| checkpoint(&it.engine));
        };
        let found = Rig::new().in_first_read(change, |it| read(it, 3));
        assert_eq!(found, [10, 15, 20]);
    }
}

#[test]
fn a_message_that_is_put_back_while_a_claim_reads_keeps_its_place() {
    let store = Rig::new();
    assert_eq!(store.claim(2), [0, 10]);
    // A claim remembers what it has read, until the next checkpoint.
    checkpoint(&store.engine);
    let put_back = |it: &Rig| {
        let (sequence, in_doubt) = (it.receipts[0].number, false);
        it.commit(Command::Unclaim { sequence, in_doubt });
    };
    let claimed = store.in_first_read(put_back, |it| it.claim(usize::MAX));
    assert_eq!(claimed[..2], [0, 20]);
}

#[test]
fn a_message_is_not_claimed_again_while_its_retry_is_read() {
    let store = Rig::new();
    assert_eq!(store.claim(2), [0, 10]);
    let (sequence, in_doubt) = (store.receipts[0].number, false);
    // This takes the next claim back to the start.
    store.commit(Command::Unclaim { sequence, in_doubt });
    let retry = Command::Defer {
        sequence: store.receipts[1].number,
        record: record(1, 25),
        in_doubt,
    };
    let claim = |it: &Rig| assert_eq!(it.claim(2), [0, 20]);
    store.in_first_read(claim, |it| it.commit(retry));
    assert_eq!(store.claim(2), [25, 30]);
}

#[test]
fn an_id_is_found_although_its_message_is_replaced_while_it_is_read() {
    for (is_alone, with_checkpoint) in itertools::iproduct!([false, true], [false, true]) {
        let store = Rig::new();
        let others = (1..MESSAGES).filter(|_| is_alone);
        store.engine.commit(others.map(cancel)).unwrap();
        let replace = move |it: &Rig| {
            it.commit(schedule(0, 1));
            with_checkpoint.then(|| checkpoint(&it.engine));
        };
        assert_eq!(store.in_first_read(replace, |it| it.find(&id(0))), Some(1));
    }
}

#[test]
fn a_count_that_skips_cancelled_messages_hides_none_that_is_added_behind_it() {
    let store = Rig::new();
    store.engine.commit((0..1000).map(cancel)).unwrap();
    let add = |it: &Rig| {
        let has_passed = |target: &TargetState| target.cursor.due_ms > 5;
        if it.engine.state.lock().targets.values().all(has_passed) && it.find(&id(0)).is_none() {
            it.commit(schedule(0, 5));
        }
    };
    store.in_each_read(add, |it| it.engine.target_stats().unwrap());
    assert_eq!(store.claim(1), [5]);
}

#[test]
fn a_claim_reads_on_past_cancelled_messages_to_say_what_is_next() {
    let store = Rig::new();
    store.engine.commit((1..1000).map(cancel)).unwrap();
    let claim = ClaimRequest {
        target: target(),
        now_ms: 0,
        max_messages: 2,
        max_bytes: usize::MAX,
    };
    let claimed = store.engine.claim(&claim).unwrap().unwrap();
    assert_eq!(due_times(claimed.messages.iter().map(|it| &it.stored)), [0]);
    assert_eq!(claimed.next.unwrap().0, 10_000);
}

fn target() -> Target {
    Target::new("/", "")
}

fn id(number: u64) -> MessageKey {
    MessageKey::Id(target(), "".into(), number.to_string().into())
}

fn cancel(number: u64) -> Command {
    Command::Cancel(id(number))
}

fn record(number: u64, due_ms: u64) -> Record {
    Record {
        target: target(),
        due_ms,
        id: Some(number.to_string().into()),
        envelope: Default::default(),
    }
}

fn schedule(number: u64, due_ms: u64) -> Command {
    Command::Schedule {
        record: record(number, due_ms),
        body: vec![0; 100].into(),
        keep_existing: false,
        receipt: None,
    }
}

fn checkpoint(engine: &Engine) {
    engine.freeze().and_then(|()| engine.checkpoint()).unwrap();
}

fn due_times<'a>(messages: impl IntoIterator<Item = &'a Stored>) -> Vec<u64> {
    messages.into_iter().map(|it| it.record.due_ms).collect()
}

impl StorageBackend for File {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let work = self.meanwhile.lock().take();
        if let Some(mut work) = work {
            work();
            *self.meanwhile.lock() = Some(work);
        }
        self.content.read(offset, out)
    }

    fn len(&self) -> Result<u64, BackendError> {
        self.content.len()
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.content.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.content.write(offset, data)
    }
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a file")
    }
}
