//! Defines the errors of admin operations.

use super::view::Match;
use crate::broker::BrokerError;
use crate::store::StoreError;

/// An error lists at most this many of the messages that share an id.
pub const MATCHES_MAX: usize = 50;

#[derive(Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub text: String,
    /// If the operation was refused because several messages have the id, this field lists them.
    pub matches: Vec<Match>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request makes no sense, whatever the sidecar's state.
    Invalid,
    /// The message is not pending, or the exchange is unknown.
    NotFound,
    /// The request is ambiguous, or the state of a message or a pause forbids it.
    Conflict,
    /// The broker could not be read.
    Broker,
    /// The store did not answer, or the sidecar is stopping.
    Unavailable,
    /// The store, or the quota of an exchange, is full.
    StoreFull,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Refuses a change by an id that several messages have.
pub fn ensure_single_match(matches: impl ExactSizeIterator<Item = Match>) -> Result<()> {
    if matches.len() <= 1 {
        return Ok(());
    }
    let text = "several messages have this id, and none was changed: give a receipt, narrow it by vhost, exchange or routing key, or give --all (in the API, all=true)";
    Err(Error {
        matches: matches.take(MATCHES_MAX).collect(),
        ..Error::new(ErrorKind::Conflict, text)
    })
}

impl Error {
    pub fn new(kind: ErrorKind, text: impl ToString) -> Self {
        Self {
            kind,
            text: text.to_string(),
            matches: Vec::new(),
        }
    }

    pub fn invalid(text: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, text)
    }

    pub fn store_full() -> Self {
        let text = "the store is full: free disk space, or raise --max-store-bytes";
        Self::new(ErrorKind::StoreFull, text)
    }

    pub fn not_pending() -> Self {
        let text = "no such message is pending: it was released, cancelled or replaced, or was never stored";
        Self::new(ErrorKind::NotFound, text)
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        let text = format!("the store did not answer: {error}");
        Self::new(ErrorKind::Unavailable, text)
    }
}

impl From<BrokerError> for Error {
    fn from(error: BrokerError) -> Self {
        Self::new(ErrorKind::Broker, error)
    }
}
