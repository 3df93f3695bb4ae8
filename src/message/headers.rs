//! Names the headers that the sidecar reads and writes.

pub const DELAY: &str = "x-delay";
pub const UNTIL: &str = "x-delay-until";
pub const EXCHANGE: &str = "x-delay-exchange";
pub const ROUTING_KEY: &str = "x-delay-routing-key";
pub const MAX_LATENESS: &str = "x-delay-max-lateness";
pub const ID: &str = "x-delay-id";
pub const IF_EXISTS: &str = "x-delay-if-exists";
pub const CANCEL: &str = "x-delay-cancel";
pub const GROUP: &str = "x-delay-group";
pub const SPREAD: &str = "x-delay-spread";
pub const REPEAT: &str = "x-delay-repeat";
pub const TIMEZONE: &str = "x-delay-timezone";
pub const REPEAT_TIMES: &str = "x-delay-repeat-times";
pub const REPEAT_UNTIL: &str = "x-delay-repeat-until";
pub const MISSED: &str = "x-delay-missed";
/// These headers mean nothing without [`REPEAT`].
pub const OF_REPEAT: [&str; 4] = [TIMEZONE, REPEAT_TIMES, REPEAT_UNTIL, MISSED];
/// This header lists the pauses before the retries of a rejected message. It stays on the message.
pub const RETRY_BACKOFF: &str = "x-retry-backoff";
/// This argument of a delayed exchange is the delay of a message that names no time.
pub const DEFAULT_DELAY_ARGUMENT: &str = "x-delayed-default";
/// This header is another spelling of [`UNTIL`]. From RabbitMQ 4.4, a quorum queue acts on it too.
pub const DELIVERY_TIME: &str = "x-opt-delivery-time";

/// A header whose name starts like this is invalid unless it is in [`CONSUMED`].
pub const PREFIX: &str = "x-delay-";

pub fn has_prefix(name: &[u8]) -> bool {
    let start = name.get(..PREFIX.len());
    start.is_some_and(|it| it.eq_ignore_ascii_case(PREFIX.as_bytes()))
}

/// These headers are removed at release. Frameworks copy headers from a received message onto new
/// ones, where these would act again.
pub const CONSUMED: [&str; 15] = [
    UNTIL,
    DELIVERY_TIME,
    EXCHANGE,
    ROUTING_KEY,
    MAX_LATENESS,
    ID,
    IF_EXISTS,
    CANCEL,
    GROUP,
    SPREAD,
    REPEAT,
    TIMEZONE,
    REPEAT_TIMES,
    REPEAT_UNTIL,
    MISSED,
];

/// Returns true if the name is in [`CONSUMED`]. Most names are ruled out by their start.
pub fn is_consumed(name: &[u8]) -> bool {
    let is = |known: &&str| name.eq_ignore_ascii_case(known.as_bytes());
    is(&DELIVERY_TIME) || (has_prefix(name) && CONSUMED.iter().any(is))
}

/// These headers list further routing keys, to which the broker routes copies of a message.
pub const COPIES: [&str; 2] = ["CC", "BCC"];

/// A quorum queue adds these headers to a message that it delivers.
pub const QUEUE_ADDED: [&str; 2] = ["x-delivery-count", "x-acquired-count"];

/// The sidecar adds these headers to the messages that it sends.
pub mod out {
    pub const DUE: &str = "x-delayed-due";
    pub const RECEIPT: &str = "x-delayed-receipt";
    pub const ID: &str = "x-delayed-id";
    pub const GROUP: &str = "x-delayed-group";
    /// This header numbers the runs of a schedule, from 1.
    pub const RUN: &str = "x-delayed-run";
    pub const ATTEMPT: &str = "x-delayed-attempt";
    pub const USER_ID: &str = "x-delayed-user-id";
    pub const EXCHANGE: &str = "x-delayed-exchange";
    pub const ROUTING_KEY: &str = "x-delayed-routing-key";
    pub const QUEUE: &str = "x-delayed-queue";
    pub const REASON: &str = "x-delayed-reason";
    pub const ERROR: &str = "x-delayed-error";
    pub const EXPIRATION: &str = "x-delayed-expiration";
    pub const BCC: &str = "x-delayed-bcc";
    pub const DELIVERY_TIME: &str = "x-delayed-delivery-time";
    /// This header lists the exchanges that a message has been released to, while bindings lead it
    /// from one to the next.
    pub const VIA: &str = "x-delayed-via";
    /// This header holds a copy of `x-death`, which RabbitMQ 4 would forget at the next death.
    pub const DEATHS: &str = "x-delayed-deaths";
    /// This header says how many bytes of an unreadable message's dead letter are its properties.
    pub const PROPERTIES_BYTES: &str = "x-delayed-properties-bytes";
    /// This header holds the outcome of a cancel, in the reply to that cancel.
    pub const OUTCOME: &str = "x-delayed-outcome";
}
