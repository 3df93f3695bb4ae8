//! Reads the body of a request to publish, within a memory budget that all such requests share.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::error::{HttpError, Result};

/// A body of 16 MiB fits a request of this size as base64.
const REQUEST_BYTES_MAX: usize = 24 << 20;
/// A request up to this size needs no budget, so that it never waits behind a large one.
const FREE_BYTES: usize = 64 << 10;
/// A client has this long to send its body, during which it holds its share of the budget.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

static BUDGET: Semaphore = Semaphore::const_new(REQUEST_BYTES_MAX);

/// Returns the body, and the share of the budget that the caller holds until it has stored it.
pub async fn read(body: Body) -> Result<(Bytes, Option<SemaphorePermit<'static>>)> {
    let announced = body.size_hint().exact().map(|it| it as usize);
    let (mut chunks, mut bytes, mut permit) = (body.into_data_stream(), Vec::new(), None);
    let mut deadline = tokio::time::Instant::now() + READ_TIMEOUT;
    loop {
        let size = announced.unwrap_or(bytes.len());
        if size > REQUEST_BYTES_MAX {
            // A client that is still sending would lose the answer if the connection closed now.
            let drain = async move { while let Some(Ok(_)) = chunks.next().await {} };
            tokio::spawn(timeout(READ_TIMEOUT, drain));
            let text = "the request is larger than 24 MiB: send fewer messages in each";
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, text));
        }
        if size > FREE_BYTES && permit.is_none() {
            let share = announced.unwrap_or(REQUEST_BYTES_MAX);
            permit = BUDGET.acquire_many(share as u32).await.ok();
            deadline = tokio::time::Instant::now() + READ_TIMEOUT;
            bytes.reserve(size - bytes.len());
        }
        match tokio::time::timeout_at(deadline, chunks.next()).await {
            Ok(Some(chunk)) => bytes.extend_from_slice(&chunk.map_err(HttpError::bad_request)?),
            Ok(None) => break,
            Err(_) => {
                let text = "the request did not arrive within 30 s";
                return Err(HttpError::new(StatusCode::REQUEST_TIMEOUT, text));
            }
        }
    }
    if let Some(permit) = &mut permit {
        drop(permit.split(permit.num_permits().saturating_sub(bytes.len())));
    }
    Ok((bytes.into(), permit))
}
