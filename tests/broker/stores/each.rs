//! What every store must do. Each test runs once for each.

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
    a_claim_that_a_crash_left_is_in_doubt_and_comes_again,
    a_clean_stop_keeps_everything_and_doubts_nothing,
    names_and_payloads_may_hold_any_bytes,
    a_full_store_recovers_as_it_drains,
);

async fn claims_come_by_due_time_then_acceptance_and_never_early(home: Home) {
    let store = home.open().await;
    let due = [(30, "d"), (10, "a"), (20, "b"), (20, "c")];
    let commands = due.map(|(due_ms, body)| schedule(record(due_ms, body)));
    store.submit(commands.into()).await.unwrap();
    assert_eq!(within("a post", store.agenda().next()).await, target());

    assert_eq!(claim(&store, 9, 9).await, []);
    let first = claim(&store, 29, 2).await;
    assert_eq!(bodies(&first), ["a", "b"]);
    add(&store, record(5, "overdue")).await;
    let unclaim = Command::Unclaim {
        sequence: first[1].sequence,
        in_doubt: false,
    };
    apply(&store, unclaim).await;
    assert_eq!(bodies(&claim(&store, 29, 9).await), ["overdue", "b", "c"]);
}

async fn commands_in_one_batch_see_each_other(home: Home) {
    let store = home.open().await;
    let old = add(&store, named("a", 1, "old")).await;
    let keep = Command::Schedule {
        record: named("a", 3, "ignored"),
        keep_existing: true,
        receipt: None,
    };
    let commands = vec![
        schedule(named("a", 2, "new")),
        keep,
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

async fn a_claim_that_a_crash_left_is_in_doubt_and_comes_again(home: Home) {
    let store = home.open().await;
    let receipt = add(&store, named("sent", 10, "sent")).await;
    add(&store, named("far", 1_000_000, "far")).await;
    assert!(!claim(&store, 10, 9).await[0].in_doubt);
    drop(store);

    let store = home.open().await;
    assert_eq!(within("a post", store.agenda().next()).await, target());
    assert_eq!(apply(&store, cancel("sent")).await, Outcome::InDoubt);
    let due_ms = 11;
    let later = Command::Reschedule { receipt, due_ms };
    assert_eq!(apply(&store, later).await, Outcome::InDoubt);
    let cancelled = apply(&store, cancel("far")).await;
    assert!(matches!(cancelled, Outcome::Removed(..)));
    let again = claim(&store, 10, 9).await;
    assert_eq!((again[0].receipt, again[0].in_doubt), (receipt, true));
}

async fn a_clean_stop_keeps_everything_and_doubts_nothing(home: Home) {
    let store = home.open().await;
    add(&store, named("a", 10, "kept")).await;
    let sequence = claim(&store, 10, 1).await[0].sequence;
    let in_doubt = false;
    apply(&store, Command::Unclaim { sequence, in_doubt }).await;
    let (id, before) = (store.id(), export(&store).await);
    drop(store.submit(vec![mark(Some("topic"), false)]));
    store.close().await.unwrap();
    drop(store);

    let store = home.open().await;
    assert_eq!((store.id(), export(&store).await), (id, before));
    assert_eq!(
        store.settings().get(Setting::Mark, &target()).unwrap(),
        "topic"
    );
    assert!(matches!(
        apply(&store, cancel("a")).await,
        Outcome::Removed(..)
    ));
}

async fn names_and_payloads_may_hold_any_bytes(home: Home) {
    let store = home.open().await;
    let target = Target::new("\0'; --", "é".repeat(127));
    let records = [0, 3_000, 9 << 20].map(|size: usize| Record {
        target: target.clone(),
        due_ms: 253_402_300_799_999,
        id: Some(size.to_le_bytes().repeat(31).into()),
        payload: (0..size).map(|it| (it % 251) as u8).collect(),
    });
    for record in &records {
        add(&store, record.clone()).await;
        let key = Key::Id(target.clone(), record.id.clone().unwrap());
        assert!(store.find(key).await.unwrap().unwrap().record == *record);
    }
    let claim = |max_bytes| Claim {
        target: target.clone(),
        now_ms: records[0].due_ms,
        max_messages: 9,
        max_bytes,
    };
    let small = store.claim(claim(1 << 20)).await.unwrap();
    assert_eq!(small.messages.len(), 2);
    let large = store.claim(claim(small.next.unwrap().1)).await.unwrap();
    assert!(large.messages[0].record == records[2]);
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
    eventually("room", async || *health.borrow() == Health::Ready).await;
}
