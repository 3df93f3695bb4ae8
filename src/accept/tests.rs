//! Tests the checks of each way in, and the results of a batch.

use std::sync::Arc;

use bytes::Bytes;
use prometheus::{Histogram, HistogramOpts};

use super::*;
use crate::amqp::{Properties, Property, Table, Value};
use crate::message::{Action, Receipt, Route, Schedule, Target};
use crate::store::Store;
use crate::store::local::Local;

const CHECKED: [Ingress; 6] = [
    Ingress::Intake,
    Ingress::Front,
    Ingress::Retry,
    Ingress::Gateway,
    Ingress::Intercepted,
    Ingress::Replay,
];

fn request(ingress: Ingress, exchange: &str, properties: &Properties<'_>) -> Request {
    let target = Target::new("/", exchange);
    Request::new(ingress, target, "key".into(), properties.encode().into())
}

fn schedule(due_ms: u64, id: Option<&'static str>) -> Action {
    Action::Schedule(Schedule {
        id: id.map(Bytes::from),
        keep_existing: true,
        ..Schedule::at(due_ms)
    })
}

fn entry(action: Action) -> Entry {
    let properties = Properties::default();
    let request = request(Ingress::Gateway, "orders", &properties);
    request.check(action, &properties).unwrap()
}

#[test]
fn every_way_in_makes_the_same_checks_but_for_those_of_the_gateways_dry_run() {
    let [plain, mut nan, mut copy, mut expiring] = [(); 4].map(|()| Properties::default());
    let nan_value = Value::new(b'd', f64::NAN.to_be_bytes().to_vec());
    nan.headers.set("odd", nan_value);
    copy.headers.set("CC", Value::text(b"queue"));
    expiring.set(Property::Expiration, b"soon");
    for ingress in CHECKED {
        let passes = |exchange, properties| {
            let checked =
                request(ingress, exchange, properties).check(schedule(1, None), properties);
            checked.is_ok()
        };
        let long = "x".repeat(256);
        assert!(passes("orders", &plain));
        assert!(!passes("x-delayed.retry", &plain) && !passes(&long, &plain));
        assert!(!passes("orders", &nan));
        assert_eq!(passes("orders", &copy), ingress == Ingress::Gateway);
        assert_eq!(passes("orders", &expiring), ingress == Ingress::Gateway);
    }
}

#[test]
fn a_message_for_one_queue_is_checked_by_that_queue_and_not_by_its_copies() {
    let mut properties = Properties::default();
    properties.headers.set("CC", Value::text(b"queue"));
    for (name, passes) in [("mail", true), ("x-delayed", false)] {
        let mut request = request(Ingress::Retry, "", &properties);
        let (name, attempt) = (name.into(), None);
        request.envelope.route = Route::Queue { name, attempt };
        let checked = request.check(schedule(1, None), &properties);
        assert_eq!(checked.is_ok(), passes);
    }
}

#[test]
fn an_exported_message_that_the_broker_would_refuse_becomes_a_dead_letter() {
    let mut expiring = Properties::default();
    expiring.set(Property::Expiration, b"soon");
    let exported = Exported {
        due_ms: 5000,
        id: None,
        receipt: Receipt {
            origin: 1,
            number: 2,
        },
        in_doubt: false,
    };
    let checked = request(Ingress::Import, "orders", &expiring).check_exported(exported);
    let (entry, is_refused) = checked.unwrap();
    assert!(is_refused && entry.request().target.is_dead_letters());
    let failure = entry.request().envelope.failure.as_ref().unwrap();
    assert_eq!((&*failure.exchange, failure.due_ms), ("orders", 5000));
}

#[test]
fn only_the_sidecars_own_names_are_refused_as_targets() {
    let none = Table::default();
    assert!(check_target("x-delayed.dead", b"key", &none).is_err());
    assert!(check_target("", b"x-delayed", &none).is_err());
    assert!(check_target("", b"x-del\r\nayed", &none).is_err());
    let copy = Table(vec![(b"CC", Value::array(&[Value::text(b"x-delayed")]))]);
    assert!(check_target("", b"orders", &copy).is_err());
    assert!(check_target("x-delayed-orders", b"x-delayed", &copy).is_ok());
}

#[test]
fn sorting_keeps_ties_in_order_and_moves_nothing_past_an_id() {
    let mut batch = Batch::default();
    let dues = [
        (3, None),
        (1, None),
        (1, None),
        (9, Some("id")),
        (2, Some("id")),
        (1, None),
    ];
    for (number, (due_ms, id)) in (0u8..).zip(dues) {
        batch.push(entry(schedule(due_ms, id)), vec![number].into());
    }
    batch.sort_by_due_time();
    assert!(batch.messages().map(|it| it.body[0]).eq([1, 2, 0, 3, 4, 5]));
}

#[tokio::test]
async fn a_batch_gives_a_result_for_each_entry_in_the_order_of_the_pushes() {
    let folder = tempfile::tempdir().unwrap();
    let commit_seconds = Histogram::with_opts(HistogramOpts::new("commit", "help")).unwrap();
    let store: Store = Arc::new(Local::open(folder.path(), None, commit_seconds).unwrap());
    let (mut batch, mut appended) = (Batch::default(), Batch::default());
    batch.push(entry(schedule(3000, None)), "late".into());
    appended.push(entry(schedule(1000, None)), "early".into());
    for action in [
        schedule(2000, Some("id")),
        schedule(4000, Some("id")),
        Action::Cancel("id".into()),
        Action::Cancel("id".into()),
    ] {
        appended.push(entry(action), Bytes::new());
    }
    batch.append(&mut appended);
    let results = batch.submit(&store, &Arc::default()).await.unwrap();

    let stored = |index: usize| match results[index] {
        EntryResult::Stored { receipt, due_ms } => (receipt, due_ms),
        other => panic!("{other:?}"),
    };
    for (index, due_ms, body) in [(0, 3000, "late"), (1, 1000, "early")] {
        assert_eq!(stored(index).1, due_ms);
        let loaded = store.load(stored(index).0).await.unwrap();
        assert_eq!(loaded.unwrap().body, body);
    }
    let rest = [
        EntryResult::Kept(stored(2).0),
        EntryResult::Cancel(CancelOutcome::Cancelled),
        EntryResult::Cancel(CancelOutcome::NotFound),
    ];
    assert_eq!(results[3..], rest);
}
