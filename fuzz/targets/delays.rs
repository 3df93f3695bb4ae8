//! This target puts arbitrary values in the headers that schedule a message. The result has to be a
//! due time within bounds, a cancel with a valid id, or a refusal that is safe to log.

#![no_main]

use xdelay::accept::check_target;
use xdelay::amqp::{Table, Value};
use xdelay::message::{Action, DelayLimits, Invalid, RequestHeaders, headers};

const ARRIVAL_MS: u64 = 1_800_000_000_000;
const MAX_DELAY_MS: u64 = 3653 * 86_400_000;
const NAMES: [&str; 15] = [
    headers::DELAY,
    headers::UNTIL,
    headers::MAX_LATENESS,
    headers::ID,
    headers::IF_EXISTS,
    headers::CANCEL,
    headers::EXCHANGE,
    headers::ROUTING_KEY,
    headers::GROUP,
    headers::SPREAD,
    headers::REPEAT,
    headers::TIMEZONE,
    headers::REPEAT_TIMES,
    headers::REPEAT_UNTIL,
    headers::MISSED,
];

// Each line of the input has a byte that picks the header's name, a type letter and a value.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let fields = bytes.split(|&byte| byte == b'\n').filter_map(|line| {
        let (&[name, kind], data) = line.split_first_chunk()?;
        Some((
            NAMES[usize::from(name) % NAMES.len()].as_bytes(),
            Value::new(kind, data),
        ))
    });
    let table = Table(fields.collect());
    let request = RequestHeaders(&table);
    match request.action(ARRIVAL_MS, DelayLimits::up_to(MAX_DELAY_MS)) {
        Ok(Action::Schedule(it)) => {
            // The first run of a schedule and its spread are each within the longest delay.
            assert!((ARRIVAL_MS..=ARRIVAL_MS + 2 * MAX_DELAY_MS).contains(&it.due_ms))
        }
        Ok(Action::Cancel(id)) => assert!((1..=255).contains(&id.len())),
        Err(Invalid(text)) => {
            assert!(text.contains("x-delay") && !text.contains(char::is_control))
        }
    }
    if let (Ok(exchange), Ok(key)) = (request.exchange(), request.routing_key()) {
        let _ = check_target(
            exchange.unwrap_or_default(),
            key.unwrap_or_default(),
            &table,
        );
    }
});
