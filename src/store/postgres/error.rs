//! This file sorts the errors of the database by what the store should do about them.

use std::error::Error;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum PgError {
    /// The error is likely to pass, so the store connects again.
    #[error("{0}")]
    Transient(String),
    /// The server refuses something. At the start that is a mistake in the options, and the process
    /// exits. Later the store connects again, because the cause may pass, as an expired password
    /// does.
    #[error("{0}")]
    Refused(String),
    /// The store cannot use this database, and stops.
    #[error("{0}")]
    Fatal(String),
}

impl PgError {
    pub(super) fn closed() -> Self {
        Self::Transient("the connection has ended".into())
    }

    pub(super) fn timed_out() -> Self {
        Self::Transient("no answer in time: check the server and its synchronous standby".into())
    }

    pub(super) fn damaged() -> Self {
        Self::Refused("the tables are not as xdelay left them".into())
    }
}

impl From<tokio_postgres::Error> for PgError {
    fn from(error: tokio_postgres::Error) -> Self {
        let (is_transient, text) = match (error.as_db_error(), error.source()) {
            // Only the error's message is kept, because its detail can quote a row.
            (Some(refusal), _) => {
                // These SQLSTATE classes are for connections, read-only transactions, rollbacks,
                // resources, operator actions and system errors.
                let classes = ["08", "25", "40", "53", "57", "58"];
                let code = refusal.code().code();
                let is_transient = classes.iter().any(|class| code.starts_with(class));
                (is_transient, refusal.message().into())
            }
            (None, Some(cause)) => {
                let kind = cause.downcast_ref().map(io::Error::kind);
                // TLS reports a refused certificate as `InvalidData`.
                let is_transient = kind.is_some_and(|kind| kind != io::ErrorKind::InvalidData);
                (is_transient, format!("{error}: {cause}"))
            }
            (None, None) => (true, error.to_string()),
        };
        if is_transient {
            Self::Transient(text)
        } else {
            Self::Refused(text)
        }
    }
}

impl From<tokio::time::error::Elapsed> for PgError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::timed_out()
    }
}
