//! Serves `/healthz` and `/readyz`, which need no token.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

use crate::admin::status::readiness;
use crate::context::Context;
use crate::store::Health;

pub fn routes(context: Arc<Context>) -> Router {
    Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(ready))
        .with_state(context)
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
