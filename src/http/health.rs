//! The endpoints that need no token: metrics, health and readiness.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use bytes::Bytes;
use tokio::sync::Mutex;

use crate::admin::status::readiness;
use crate::context::Context;
use crate::store::Health;

/// When the metrics were last gathered, and their text.
type LatestScrape = Mutex<Option<(Instant, Bytes)>>;

pub fn routes() -> Router<Arc<Context>> {
    let latest = Arc::new(<[LatestScrape; 2]>::default());
    Router::new()
        .route(
            "/metrics",
            get(move |state, headers| metrics(state, headers, latest.clone())),
        )
        .route("/healthz", get(health))
        .route("/readyz", get(ready))
}

/// Requests that wait at the same time share one answer, so that many cost no more than one.
async fn metrics(
    State(context): State<Arc<Context>>,
    headers: HeaderMap,
    latest: Arc<[LatestScrape; 2]>,
) -> impl IntoResponse {
    let asked = Instant::now();
    let is_for_prometheus = headers.contains_key("x-prometheus-scrape-timeout-seconds");
    let mut latest = latest[usize::from(is_for_prometheus)].lock().await;
    let text = match &*latest {
        Some((gathered, text)) if *gathered > asked => text.clone(),
        _ => {
            // The other probes get their turn first, and more requests get to share this answer.
            tokio::task::yield_now().await;
            let gathered = Instant::now();
            let text = context.metrics.render(&context.store, is_for_prometheus);
            let text = Bytes::from(text.await);
            *latest = Some((gathered, text.clone()));
            text
        }
    };
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}

async fn health(State(context): State<Arc<Context>>) -> (StatusCode, String) {
    match &*context.store.health().borrow() {
        Health::Failed(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("store: {cause}\n")),
        _ => (StatusCode::OK, "ok\n".into()),
    }
}

async fn ready(State(context): State<Arc<Context>>) -> (StatusCode, String) {
    let (ready, problems) = readiness(&context);
    let problems: String = problems.iter().map(|line| format!("{line}\n")).collect();
    match ready {
        true => (StatusCode::OK, format!("ready\n{problems}")),
        false => (StatusCode::SERVICE_UNAVAILABLE, problems),
    }
}
