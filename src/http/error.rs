//! Maps an operation's error to an HTTP status and a JSON body.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::admin::view::Match;
use crate::admin::{Error, ErrorKind};

/// Every call that fails answers with this body.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct HttpError {
    #[serde(skip)]
    pub status: StatusCode,
    #[serde(rename = "error")]
    pub text: String,
    /// If the call failed because several messages have the id, this field lists up to 50 of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    matches: Vec<Match>,
}

pub type Result<T> = std::result::Result<T, HttpError>;

impl HttpError {
    pub fn new(status: StatusCode, text: impl ToString) -> Self {
        Self {
            status,
            text: text.to_string(),
            matches: Vec::new(),
        }
    }

    pub fn bad_request(text: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }
}

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Broker => StatusCode::BAD_GATEWAY,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::StoreFull => StatusCode::INSUFFICIENT_STORAGE,
        };
        Self {
            matches: error.matches,
            ..Self::new(status, error.text)
        }
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
