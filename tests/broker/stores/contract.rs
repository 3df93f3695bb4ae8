//! These tests cover what every store must do. Each runs once on each store.

use super::*;
use crate::support::within;

macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn redb() {
                super::$test(super::Home::folder().await).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$test(super::Home::database().await).await;
            }
        }
    )*};
}

on_each_store!(
    claims_come_by_due_time_then_acceptance_and_never_early,
    commands_in_one_batch_see_each_other,
    one_id_on_many_routing_keys_is_as_many_messages,
    keep_supersedes_a_claimed_message_which_stays_however_it_is_put_back,
    a_superseded_message_stays_so_through_a_crash_and_moves_to_another_store,
    a_claim_that_a_crash_left_is_in_doubt_and_comes_again,
    a_clean_stop_keeps_everything_and_doubts_nothing,
    names_and_bodies_may_hold_any_bytes,
    a_full_store_recovers_as_it_drains,
    an_ack_counter_holds_cancels_back_through_a_crash_and_wakes_nobody,
);

async fn claims_come_by_due_time_then_acceptance_and_never_early(home: Home) {
    let store = home.open().await;
    let due = [(30, "d"), (10, "a"), (20, "b"), (20, "c")];
    let commands = due.map(|(due_ms, body)| schedule(record(due_ms, body)));
    store.submit(commands.into()).await.unwrap();
    assert_eq!(
        within("a wake-up", store.wake_queue().next()).await,
        target()
    );

    assert_eq!(claim(&store, 9, 9).await, []);
    let first = claim(&store, 29, 2).await;
    assert_eq!(bodies(&first), ["a", "b"]);
    add(&store, record(5, "overdue")).await;
    let unclaim = Command::Unclaim {
        sequence: first[1].stored.sequence,
        in_doubt: false,
    };
    apply(&store, unclaim).await;
    assert_eq!(bodies(&claim(&store, 29, 9).await), ["overdue", "b", "c"]);
}

async fn commands_in_one_batch_see_each_other(home: Home) {
    let store = home.open().await;
    let old = add(&store, named("a", 1, "old")).await;
    let commands = vec![
        schedule(named("a", 2, "new")),
        keep(named("a", 3, "ignored")),
        Command::Purge(old),
        schedule(named("b", 1, "cancelled")),
        cancel("b"),
        cancel("b"),
    ];
    let outcomes = store.submit(commands).await.unwrap();
    use Outcome::*;
    assert!(
        matches!(&outcomes[..], [Stored(new), Kept(kept), Missing, Stored(b), Removed(gone, _), Missing]
            if new == kept && b == gone),
        "{outcomes:?}"
    );
    assert_eq!(bodies(&export(&store).await), ["new"]);
}

async fn one_id_on_many_routing_keys_is_as_many_messages(home: Home) {
    const KEYS: usize = 3_000;
    let store = home.open().await;
    let on_key = |number: usize, body: &str| {
        let (mut record, body) = named("42", 1, body);
        record.envelope = envelope(&number.to_string());
        (record, body)
    };
    let first = (0..KEYS).map(|number| schedule(on_key(number, "first")));
    store.submit(first.collect()).await.unwrap();
    add(&store, named("43", 1, "another id")).await;
    // An export makes a checkpoint.
    assert_eq!(export(&store).await.len(), KEYS + 1);

    add(&store, on_key(0, "replaced")).await;
    let kept = apply(&store, keep(on_key(1, "dropped"))).await;
    assert!(matches!(kept, Outcome::Kept(_)));
    let cancel_on = |number| Command::Cancel(on_key(number, "").0.key().unwrap());
    let cancelled = apply(&store, cancel_on(2)).await;
    assert!(matches!(cancelled, Outcome::Removed(..)));
    assert_eq!(apply(&store, cancel_on(KEYS)).await, Outcome::Missing);

    let mut found = store.find_by_id(target(), "42".into()).await.unwrap();
    found.sort_by_key(Stored::position);
    let left = [1].into_iter().chain(3..KEYS).map(|it| on_key(it, "first"));
    let expected = left.chain([on_key(0, "replaced")]);
    let found = load(&store, found).await.into_iter();
    assert!(found.map(|it| (it.stored.record, it.body)).eq(expected));
}

async fn keep_supersedes_a_claimed_message_which_stays_however_it_is_put_back(home: Home) {
    let store = home.open().await;
    for (is_deferred, with_checkpoint) in itertools::iproduct!([false, true], [false, true]) {
        let receipt = add(&store, named("job", 1, "old")).await;
        let Stored {
            sequence, record, ..
        } = claim(&store, 1, 1).await.remove(0).stored;
        if with_checkpoint {
            export(&store).await;
        }
        let next = apply(&store, keep(named("job", 9, "next"))).await;
        assert!(matches!(next, Outcome::Stored(_)), "{next:?}");
        let in_doubt = false;
        let put_back = match is_deferred {
            false => Command::Unclaim { sequence, in_doubt },
            true => Command::Defer {
                sequence,
                record,
                in_doubt,
            },
        };
        assert_eq!(apply(&store, put_back).await, Outcome::Applied);
        let sooner = Command::Reschedule { receipt, due_ms: 0 };
        assert_eq!(apply(&store, sooner).await, Outcome::Applied);

        let holders = store.find_by_id(target(), "job".into()).await.unwrap();
        assert_eq!(bodies(&load(&store, holders).await), ["next"]);
        add(&store, named("job", 9, "replaced")).await;
        let cancelled = apply(&store, cancel("job")).await;
        assert!(matches!(cancelled, Outcome::Removed(..)));
        assert_eq!(apply(&store, cancel("job")).await, Outcome::Missing);

        let again = claim(&store, 9, 9).await;
        assert_eq!(bodies(&again), ["old"]);
        assert_eq!(again[0].stored.receipt, receipt);
        assert_eq!(again[0].stored.record.id.as_ref().unwrap(), "job");
        let sequence = again[0].stored.sequence;
        apply(&store, Command::Done { sequence }).await;
    }
}

async fn a_superseded_message_stays_so_through_a_crash_and_moves_to_another_store(home: Home) {
    let mut store = home.open().await;
    add(&store, named("job", 1, "first")).await;
    claim(&store, 1, 1).await;
    // The first message is claimed when it is superseded, and the second is in doubt from the
    // crash.
    apply(&store, keep(named("job", 1, "second"))).await;
    claim(&store, 1, 1).await;
    drop(store);
    store = home.open().await;
    apply(&store, keep(named("job", 1_000_000, "third"))).await;
    drop(store);
    store = home.open().await;
    let exported = export(&store).await;
    assert_eq!(bodies(&exported), ["first", "second", "third"]);

    let homes = [Home::folder().await, Home::database().await];
    let mut stores = vec![store];
    // A message that was tried again is exported behind the one that superseded it.
    for (home, order) in homes.iter().zip([[0, 1, 2], [2, 0, 1]]) {
        let restore = order.map(|index| Command::Restore {
            record: exported[index].stored.record.clone(),
            body: exported[index].body.clone(),
            receipt: exported[index].stored.receipt,
            in_doubt: exported[index].stored.in_doubt,
        });
        let other = home.open().await;
        other.submit(restore.into()).await.unwrap();
        stores.push(other);
    }
    for store in stores {
        let cancelled = apply(&store, cancel("job")).await;
        assert_eq!(
            cancelled,
            Outcome::Removed(exported[2].stored.receipt, target())
        );
        assert_eq!(apply(&store, cancel("job")).await, Outcome::Missing);
        assert_eq!(bodies(&claim(&store, 1, 9).await), ["first", "second"]);
    }
}

async fn a_claim_that_a_crash_left_is_in_doubt_and_comes_again(home: Home) {
    let store = home.open().await;
    let receipt = add(&store, named("sent", 10, "sent")).await;
    add(&store, named("far", 1_000_000, "far")).await;
    assert!(!claim(&store, 10, 9).await[0].stored.in_doubt);
    drop(store);

    let store = home.open().await;
    assert_eq!(
        within("a wake-up", store.wake_queue().next()).await,
        target()
    );
    assert_eq!(apply(&store, cancel("sent")).await, Outcome::InDoubt);
    let due_ms = 11;
    let later = Command::Reschedule { receipt, due_ms };
    assert_eq!(apply(&store, later).await, Outcome::InDoubt);
    let cancelled = apply(&store, cancel("far")).await;
    assert!(matches!(cancelled, Outcome::Removed(..)));
    let again = claim(&store, 10, 9).await;
    assert_eq!(
        (again[0].stored.receipt, again[0].stored.in_doubt),
        (receipt, true)
    );
}

async fn a_clean_stop_keeps_everything_and_doubts_nothing(home: Home) {
    let store = home.open().await;
    add(&store, named("a", 10, "kept")).await;
    let sequence = claim(&store, 10, 1).await[0].stored.sequence;
    let in_doubt = false;
    apply(&store, Command::Unclaim { sequence, in_doubt }).await;
    let (id, before) = (store.id(), export(&store).await);
    drop(store.submit(vec![mark(Some("topic"), false)]));
    store.close().await.unwrap();
    drop(store);

    let store = home.open().await;
    assert_eq!((store.id(), export(&store).await), (id, before));
    assert_eq!(store.config().setting(&target()), Some(mark_of("topic")));
    assert!(matches!(
        apply(&store, cancel("a")).await,
        Outcome::Removed(..)
    ));
}

async fn names_and_bodies_may_hold_any_bytes(home: Home) {
    let store = home.open().await;
    let target = Target::new("\0'; --", "é".repeat(127));
    const SIZES: [usize; 3] = [0, 3_000, 9 << 20];
    let records = SIZES.map(|size| Record {
        target: target.clone(),
        due_ms: 253_402_300_799_999,
        id: Some(size.to_le_bytes().repeat(31).into()),
        envelope: envelope(""),
    });
    let bodies = SIZES.map(|size| Bytes::from_iter((0..size).map(|it| (it % 251) as u8)));
    for (record, body) in records.iter().zip(&bodies) {
        let receipt = add(&store, (record.clone(), body.clone())).await;
        assert!(store.load(receipt).await.unwrap().unwrap().body == body);
        let key = record.key().unwrap();
        assert!(store.find(key).await.unwrap().unwrap().record == *record);
    }
    let claim = |max_bytes| ClaimRequest {
        target: target.clone(),
        now_ms: records[0].due_ms,
        max_messages: 9,
        max_bytes,
    };
    let small = store.claim(claim(1 << 20)).await.unwrap();
    assert_eq!(small.messages.len(), 2);
    let large = store.claim(claim(small.next.unwrap().1)).await.unwrap();
    assert!(large.messages[0].stored.record == records[2]);
    assert!(large.messages[0].body == bodies[2]);
    assert_eq!(large.next, None);
}

async fn a_full_store_recovers_as_it_drains(home: Home) {
    let store = home.open_with(Some(10_000)).await;
    let health = store.health();
    add(&store, named("big", 1, &"x".repeat(10_000))).await;
    eventually("a full store", async || {
        apply(&store, cancel("none")).await;
        *health.borrow() == Health::Full
    })
    .await;
    apply(&store, cancel("big")).await;
    eventually("free space", async || *health.borrow() == Health::Ready).await;
}

async fn an_ack_counter_holds_cancels_back_through_a_crash_and_wakes_nobody(home: Home) {
    let store = home.open().await;
    let changes = store.config().subscribe();
    apply(&store, set_acked(Some(1))).await;
    apply(&store, delivered(2, named("a", 5, ""))).await;
    apply(&store, delivered(3, named("b", 5, ""))).await;
    assert!(!changes.has_changed().unwrap());
    drop(store);

    let store = home.open().await;
    let readers = async |vhost: &str| store.intake_readers(vhost.into()).await.unwrap();
    assert_eq!(
        (readers("/").await, readers("v").await),
        (vec![reader()], vec![])
    );
    assert_eq!(apply(&store, cancel("a")).await, Outcome::Unacked);
    let (origin, number) = (reader().origin, 2);
    let receipt = Receipt { origin, number };
    for (due_ms, outcome) in [(6, Outcome::Unacked), (4, Outcome::Applied)] {
        assert_eq!(
            apply(&store, Command::Reschedule { receipt, due_ms }).await,
            outcome
        );
    }
    let commands = vec![
        set_acked(Some(2)),
        cancel("a"),
        cancel("b"),
        set_acked(None),
        cancel("b"),
    ];
    let outcomes = store.submit(commands).await.unwrap();
    use Outcome::*;
    assert!(
        matches!(
            outcomes[..],
            [Applied, Removed(..), Unacked, Applied, Removed(..)]
        ),
        "{outcomes:?}"
    );
    assert_eq!(readers("/").await, []);
}
