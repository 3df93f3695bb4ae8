//! The calls under `/api/v1`. `openapi.json` describes them.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::token::Token;
use crate::admin::changes::{self, BulkFlags, Change, ChangeReport};
use crate::admin::dead::{self, DeadFilter, DeadListing, ReplayReport};
use crate::admin::due_time::Move;
use crate::admin::error::{Error, Result};
use crate::admin::filter::{Filter, Parameters};
use crate::admin::status::{self, PauseReport, Status};
use crate::admin::view::{Detail, Listing};
use crate::admin::{find_target, listing};
use crate::backup::{self, Import, ImportError, Imported};
use crate::context::Context;
use crate::message::{Receipt, Target};
use crate::store::{MessageKey, TargetFilter};

type Shared = State<Arc<Context>>;

const PAGE_DEFAULT: usize = 100;
/// For these an empty value is a value: the default exchange, and the empty key.
const MAY_BE_EMPTY: &[&str] = &["exchange", "routing_key"];

pub fn routes(token: Token) -> Router<Arc<Context>> {
    let bulk = |change| post(move |state, parameters| change_many(state, parameters, change));
    let calls = Router::new()
        .route("/status", get(show_status))
        .route("/messages", get(list).delete(cancel_by_id))
        .route(
            "/messages/{receipt}",
            get(show).delete(cancel).patch(move_one),
        )
        .route("/cancel", bulk(Change::Cancel))
        .route("/purge", bulk(Change::Purge))
        .route("/release", bulk(Change::Release))
        .route("/reschedule", post(move_many))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route("/dead", get(list_dead))
        .route("/dead/replay", post(replay))
        .route("/openapi.json", get(describe))
        .route("/export", get(export))
        .route("/import", post(import))
        .fallback(async || {
            let text = "no such call: /api/v1/openapi.json lists them";
            Error::new(StatusCode::NOT_FOUND, text)
        })
        .layer(middleware::from_fn_with_state(token, guard));
    Router::new().nest("/api/v1", calls)
}

async fn guard(State(token): State<Token>, request: Request, next: Next) -> Response {
    if token.is_in(request.headers()) {
        super::port::exempt_from_eviction(&request);
        let response = next.run(request).await;
        return ([(header::CACHE_CONTROL, "no-store")], response).into_response();
    }
    let text = "the admin token is missing or wrong: it is XDELAY_ADMIN_TOKEN, or else in the file admin-token in the data folder, and goes in the header Authorization: Bearer TOKEN";
    let error = Error::new(StatusCode::UNAUTHORIZED, text);
    ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

async fn show_status(State(context): Shared) -> Result<Json<Status>> {
    status::status(&context).await.map(Json)
}

async fn list(State(context): Shared, parameters: Parameters) -> Result<Json<Listing>> {
    let mut parameters = parameters.without_blanks(MAY_BE_EMPTY);
    let (filter, from) = (parameters.filter()?, parameters.cursor()?);
    let limit = parameters.limit(listing::PAGE_MAX)?.unwrap_or(PAGE_DEFAULT);
    parameters.finish()?;
    listing::list(&context.store, &filter, from, limit)
        .await
        .map(Json)
}

async fn show(State(context): Shared, path: Path<String>) -> Result<Json<Detail>> {
    listing::show(&context.store, receipt(&path)?)
        .await
        .map(Json)
}

async fn cancel(
    State(context): Shared,
    path: Path<String>,
    parameters: Parameters,
) -> Result<Json<Value>> {
    parameters.finish()?;
    let cancelled = changes::cancel(&context, vec![MessageKey::Receipt(receipt(&path)?)]).await;
    cancelled.and_then(confirm_cancel)
}

async fn cancel_by_id(State(context): Shared, mut parameters: Parameters) -> Result<Json<Value>> {
    let filter = Filter {
        selection: TargetFilter {
            vhost: parameters.name("vhost")?,
            exchange: parameters.exchange()?,
        },
        routing_key: parameters.text("routing_key")?,
        id: parameters.name("id")?,
        ..Filter::default()
    };
    if filter.id.is_none() {
        let text = "give id; to cancel by filter, POST to /api/v1/cancel";
        return Err(Error::invalid(text));
    }
    let all = parameters.flag("all")? == Some(true);
    parameters.finish()?;
    changes::cancel_by_id(&context, &filter, all)
        .await
        .and_then(confirm_cancel)
}

fn confirm_cancel(cancelled: Vec<(Receipt, Target)>) -> Result<Json<Value>> {
    let (receipt, Target { vhost, exchange }) = cancelled.first().ok_or_else(Error::not_pending)?;
    Ok(Json(json!({
        "outcome": "cancelled",
        "count": cancelled.len(),
        "receipt": receipt.to_string(),
        "vhost": vhost,
        "exchange": exchange,
    })))
}

/// Any content type will do, since `curl -d` claims to send a form.
async fn move_one(
    State(context): Shared,
    path: Path<String>,
    parameters: Parameters,
    body: Bytes,
) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Patch {
        due: Option<Value>,
        by: Option<Value>,
    }
    parameters.finish()?;
    let Patch { due, by } = serde_json::from_slice(&body).map_err(|error| {
        Error::invalid(format!(
            r#"give {{"due": TIME}} or {{"by": DURATION}}: {error}"#
        ))
    })?;
    let text = |value: Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), String::from)
    };
    let how = Move::parse(due.map(text).as_deref(), by.map(text).as_deref())?;
    let receipt = receipt(&path)?;
    let due = changes::reschedule(&context, receipt, how).await?;
    Ok(Json(json!({ "receipt": receipt.to_string(), "due": due })))
}

async fn move_many(state: Shared, mut parameters: Parameters) -> Result<Json<ChangeReport>> {
    let (due, by) = (parameters.text("due")?, parameters.text("by")?);
    let how = Move::parse(due.as_deref(), by.as_deref())?;
    change_many(state, parameters, Change::Reschedule(how)).await
}

async fn change_many(
    State(context): Shared,
    mut parameters: Parameters,
    change: Change,
) -> Result<Json<ChangeReport>> {
    let filter = parameters.filter()?;
    let progress = parameters.take("cursor", str::parse)?.unwrap_or_default();
    let scope = finish_bulk(parameters, filter != Filter::default())?;
    changes::change_page(&context, change, &filter, progress, scope)
        .await
        .map(Json)
}

async fn list_dead(State(context): Shared, parameters: Parameters) -> Result<Json<DeadListing>> {
    let mut parameters = parameters.without_blanks(MAY_BE_EMPTY);
    let filter = DeadFilter::take(&mut parameters)?;
    let limit = parameters.limit(dead::LETTERS_MAX)?.unwrap_or(PAGE_DEFAULT);
    parameters.finish()?;
    dead::list(context, filter, limit).await.map(Json)
}

async fn replay(State(context): Shared, mut parameters: Parameters) -> Result<Json<ReplayReport>> {
    let filter = DeadFilter::take(&mut parameters)?;
    let limit = parameters.limit(dead::LETTERS_MAX)?;
    let scope = finish_bulk(parameters, filter != DeadFilter::default())?;
    // A second dry run would count the same letters again.
    let limit = limit.unwrap_or(if scope.dry_run {
        usize::MAX
    } else {
        dead::LETTERS_MAX
    });
    dead::replay(context, filter, limit, scope).await.map(Json)
}

/// Reads the rest of a call that changes many messages.
fn finish_bulk(mut parameters: Parameters, is_filtered: bool) -> Result<BulkFlags> {
    let scope = BulkFlags {
        all: parameters.flag("all")? == Some(true),
        dry_run: parameters.flag("dry_run")? == Some(true),
    };
    parameters.finish()?;
    match is_filtered || scope.all {
        true => Ok(scope),
        false => Err(Error::invalid(
            "give a filter, or all=true for every message",
        )),
    }
}

async fn describe() -> impl IntoResponse {
    let description = include_str!("openapi.json");
    ([(header::CONTENT_TYPE, "application/json")], description)
}

async fn pause(State(context): Shared, parameters: Parameters) -> Result<Json<PauseReport>> {
    let target = match one_or_all(parameters)? {
        Some((vhost, name)) => Some(find_target::exchange(&context, vhost, &name).await?),
        None => None,
    };
    status::pause(&context, target.clone()).await?;
    confirm_pausing(&context, target).await
}

async fn resume(State(context): Shared, parameters: Parameters) -> Result<Json<PauseReport>> {
    let target = match one_or_all(parameters)? {
        Some((vhost, name)) => Some(find_target::paused(&context, vhost, &name).await?),
        None => None,
    };
    status::resume(&context, target.clone()).await?;
    confirm_pausing(&context, target).await
}

async fn confirm_pausing(context: &Context, target: Option<Target>) -> Result<Json<PauseReport>> {
    Ok(Json(PauseReport {
        vhost: target.map(|target| target.vhost.to_string()),
        status: status::status(context).await?,
    }))
}

async fn export(State(context): Shared, parameters: Parameters) -> Result<Response> {
    parameters.finish()?;
    tracing::info!(act = "export", "an operator exports the store");
    let lines = Body::from_stream(backup::export(&context.store));
    Ok(([(header::CONTENT_TYPE, "application/jsonl")], lines).into_response())
}

async fn import(
    State(context): Shared,
    mut parameters: Parameters,
    body: Body,
) -> Result<Json<Imported>> {
    let import = Import {
        store: context.store.clone(),
        metrics: context.metrics.clone(),
        endpoint: Some(context.endpoint.clone()),
        max_message_bytes: parameters.take("max_message_bytes", str::parse)?,
        pause: parameters.flag("pause")? != Some(false),
        dry_run: parameters.flag("dry_run")? == Some(true),
    };
    parameters.finish()?;
    let (mut text, mut imported) = (body.into_data_stream().fuse(), Imported::default());
    let outcome = import.run(&mut text, &mut imported).await;
    let Imported { added, paused, .. } = imported;
    if !import.dry_run {
        let (skipped, complete) = (imported.skipped, outcome.is_ok());
        tracing::info!(
            act = "import",
            added,
            skipped,
            paused,
            complete,
            "an operator imported messages"
        );
    }
    let Err(error) = outcome else {
        return Ok(Json(imported));
    };
    // A client that is still sending would lose the answer if the connection closed now.
    tokio::spawn(async move { while let Some(Ok(_)) = text.next().await {} });
    let status = match error {
        ImportError::Line(..) | ImportError::Upload(_) => StatusCode::BAD_REQUEST,
        ImportError::Full => StatusCode::INSUFFICIENT_STORAGE,
        ImportError::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let mut text = error.to_string();
    if added > 0 {
        text += &format!(". Messages added before that: {added}; a second import skips them");
    }
    if paused {
        text += ". Releases are paused";
    }
    Err(Error::new(status, text))
}

pub fn receipt(text: &str) -> Result<Receipt> {
    text.parse()
        .map_err(|cause| Error::new(StatusCode::NOT_FOUND, cause))
}

/// The vhost, if one is given, and the exchange. `None` stands for all exchanges.
fn one_or_all(mut parameters: Parameters) -> Result<Option<(Option<String>, String)>> {
    let (vhost, exchange) = (parameters.name("vhost")?, parameters.exchange()?);
    parameters.finish()?;
    match (vhost, exchange) {
        (Some(_), None) => Err(Error::invalid("give an exchange too, or neither for all")),
        (vhost, exchange) => Ok(exchange.map(|exchange| (vhost, exchange))),
    }
}
