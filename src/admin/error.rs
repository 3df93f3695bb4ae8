//! Why an admin call failed.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tracing::Instrument;

use super::view::Match;
use crate::broker::BrokerError;
use crate::store::StoreError;

/// The most matches that a refusal lists.
pub const MATCHES_MAX: usize = 50;

#[derive(Debug)]
pub struct Error {
    pub status: StatusCode,
    pub text: String,
    /// The messages that an id could mean, if that is why the call was refused.
    pub matches: Vec<Match>,
}

pub type Result<T> = std::result::Result<T, Error>;

/// A caller that hangs up must not cut in between a commit and its log line or its acks.
pub async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let ended = tokio::spawn(work.in_current_span()).await;
    ended.map_err(|error| Error::new(StatusCode::SERVICE_UNAVAILABLE, error))?
}

/// Refuses a change by an id that several messages have.
pub fn ensure_single_match(matches: impl ExactSizeIterator<Item = Match>) -> Result<()> {
    if matches.len() <= 1 {
        return Ok(());
    }
    let text = "several messages have this id, and none was changed: give a receipt, narrow it by vhost, exchange or routing key, or give --all (in the API, all=true)";
    Err(Error {
        matches: matches.take(MATCHES_MAX).collect(),
        ..Error::new(StatusCode::CONFLICT, text)
    })
}

impl Error {
    pub fn new(status: StatusCode, text: impl ToString) -> Self {
        Self {
            status,
            text: text.to_string(),
            matches: Vec::new(),
        }
    }

    pub fn invalid(text: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }

    pub fn not_pending() -> Self {
        let text = "no such message is pending: it was released, cancelled or replaced, or was never stored";
        Self::new(StatusCode::NOT_FOUND, text)
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        let text = format!("the store did not answer: {error}");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, text)
    }
}

impl From<BrokerError> for Error {
    fn from(fault: BrokerError) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, fault)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut body = serde_json::json!({ "error": self.text });
        if !self.matches.is_empty() {
            body["matches"] = serde_json::json!(self.matches);
        }
        (self.status, Json(body)).into_response()
    }
}
