//! These tests cover the rules for schedules, on both stores.

use xdelay::message::{Action, DelayLimits, NextRun, RequestHeaders};

use super::*;

/// Returns the schedule `job`, which is published at `now_ms` and runs every second.
fn job(now_ms: u64, body: &str) -> NewMessage {
    let headers = [("x-delay-id", "job"), ("x-delay-repeat", "every 1s")];
    let headers = headers
        .map(|(name, value)| (name, value.into()))
        .into_iter()
        .collect();
    let action = RequestHeaders(&headers).action(now_ms, DelayLimits::up_to(u64::MAX));
    let Ok(Action::Schedule(first)) = action else {
        panic!("{action:?}")
    };
    let (mut record, body) = named("job", first.due_ms, body);
    let (run, repeat) = (Some(1), first.repeat);
    record.envelope = Envelope {
        run,
        repeat,
        ..Envelope::default()
    }
    .encode();
    (record, body)
}

fn end_run(run: &Loaded, failed: Option<Record>) -> Command {
    let due_ms = run.stored.record.due_ms + 1000;
    let next = NextRun {
        since_ms: 0,
        number: due_ms / 1000,
        planned_ms: due_ms,
        due_ms,
    };
    let failed = failed.map(|it| Box::new((it, false)));
    Command::EndRun {
        sequence: run.stored.sequence,
        next,
        body_bytes: run.body.len(),
        failed,
    }
}

/// Returns the due time, the number and the body of each pending run, by due time.
async fn runs(store: &Store) -> Vec<(u64, u64, String)> {
    let all = export(store).await;
    let number = |it: &Loaded| {
        Envelope::decode(&it.stored.record.envelope)
            .unwrap()
            .run
            .unwrap_or(0)
    };
    let runs = all.iter().zip(bodies(&all));
    let mut runs =
        Vec::from_iter(runs.map(|(it, body)| (it.stored.record.due_ms, number(it), body)));
    runs.sort();
    runs
}

async fn a_schedule_neither_ends_nor_forks(home: Home) {
    let (store, large) = (home.open().await, "large".repeat(2000));
    add(&store, job(0, &large)).await;
    let first = claim(&store, 1000, 1).await.remove(0);
    let twice = store.submit(vec![end_run(&first, None); 2]).await.unwrap();
    assert_eq!(twice, [Outcome::Applied, Outcome::Missing]);
    assert_eq!(runs(&store).await, [(2000, 2, large.clone())]);

    // A failed run and the next one each keep the body.
    let second = claim(&store, 2000, 1).await.remove(0);
    assert_ne!(second.stored.receipt, first.stored.receipt);
    apply(&store, end_run(&second, Some(record(99_000, "").0))).await;
    assert_eq!(
        runs(&store).await,
        [(3000, 3, large.clone()), (99_000, 0, large)]
    );
    apply(&store, Command::Purge(second.stored.receipt)).await;

    let waiting = apply(&store, schedule(job(2500, "waiting"))).await;
    assert!(
        matches!(waiting, Outcome::Continued(_, Some(3000))),
        "{waiting:?}"
    );
    let third = claim(&store, 3000, 1).await.remove(0);
    assert!(matches!(
        apply(&store, keep(job(3001, "kept"))).await,
        Outcome::Kept(_)
    ));
    apply(&store, schedule(job(3001, "claimed"))).await;
    let repeating = export(&store)
        .await
        .into_iter()
        .map(|it| it.stored.record.repeats());
    assert!(
        repeating.eq([false, true]),
        "an export has the schedule once"
    );
    apply(&store, end_run(&third, None)).await;
    assert_eq!(runs(&store).await, [(4000, 4, "claimed".into())]);

    let fourth = claim(&store, 4000, 1).await.remove(0);
    assert!(matches!(
        apply(&store, cancel("job")).await,
        Outcome::Removed(..)
    ));
    assert_eq!(
        apply(&store, end_run(&fourth, None)).await,
        Outcome::Missing
    );
    assert_eq!(runs(&store).await, []);
}

#[tokio::test]
async fn a_schedule_in_a_folder_neither_ends_nor_forks() {
    a_schedule_neither_ends_nor_forks(Home::folder().await).await;
}

#[tokio::test]
async fn a_schedule_in_postgres_neither_ends_nor_forks() {
    a_schedule_neither_ends_nor_forks(Home::database().await).await;
}
