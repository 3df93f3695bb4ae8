//! This target takes any bytes as a stored message, which has to be shown, released and retried
//! without a panic, and never dropped.

#![no_main]

use bytes::Bytes;
use xdelay::admin::view;
use xdelay::amqp::Properties;
use xdelay::message::{Envelope, Outgoing, Reason, Receipt, Route, Target};
use xdelay::release::retry::{self, ReleaseError};
use xdelay::store::Record;

const NOW_MS: u64 = 1_800_000_000_000;

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    let payload = payload.to_vec().into();
    let (converted, body) = Envelope::split_legacy_payload(&payload);
    check(converted, &body);
    check(payload, &body);
});

fn check(encoded: Bytes, body: &[u8]) {
    let record = Record {
        target: Target::new("/", "orders"),
        due_ms: NOW_MS,
        id: None,
        envelope: encoded,
    };
    let error = ReleaseError::new(Reason::Nacked, "full");
    let next = retry::after_failure(record.clone(), error, 3, NOW_MS);
    let Ok(envelope) = Envelope::decode(&record.envelope) else {
        return assert_eq!(next.unwrap().envelope, record.envelope);
    };
    assert_eq!(
        Envelope::decode(&envelope.clone().encode()).as_ref(),
        Ok(&envelope)
    );
    match next {
        Some(next) => assert_eq!(
            Envelope::decode(&next.envelope).unwrap().properties,
            envelope.properties
        ),
        None => assert_eq!(envelope.route, Route::Reply),
    }
    retry::too_late(&record, &envelope, None, NOW_MS);
    view::Content::new(&envelope.properties, body);
    let outgoing = Outgoing {
        envelope: &envelope,
        exchange: "orders",
        receipt: Receipt {
            origin: 1,
            number: 2,
        },
        due_ms: NOW_MS,
        id: Some(b"id"),
        only_user: Some("xdelay"),
    };
    let dead = envelope
        .failure
        .as_ref()
        .map(|failure| outgoing.dead_letter(failure));
    for properties in dead.into_iter().chain([outgoing.delivery()]).flatten() {
        Properties::parse(&properties.encode()).unwrap();
    }
}
