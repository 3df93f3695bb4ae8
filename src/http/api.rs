//! Serves the JSON API under `/api/v1`, and the OpenAPI document that describes it.
//!
//! One attribute both routes a handler and describes it. The doc comments of the handlers and of
//! their parameters are the text of that document, so they speak to users of the API.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Ref, ResponseBuilder, SecurityRequirement};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Auth;
use super::error::{HttpError, Result};
use super::query::{self, BulkParameters, FilterParameters, Query, path_receipt};
use super::{policy_calls, request_body};
use crate::admin::backup::ImportOptions;
use crate::admin::change_pending::{Cancelled, Change, ChangeCursor, ChangeReport};
use crate::admin::dead::{DeadListing, ReplayReport};
use crate::admin::due_time::Move;
use crate::admin::filter::{Cursor, DeadFilter, Filter};
use crate::admin::new_message::NewMessage;
use crate::admin::pause::{NamedExchange, PauseReport};
use crate::admin::publish::Published;
use crate::admin::status::Status;
use crate::admin::view::{Detail, Listing};
use crate::admin::{Admin, Interface};
use crate::backup::Imported;
use crate::message::Reason;
use crate::store::TargetFilter;

const LIMIT_DEFAULT: usize = 100;
const PREFIX: &str = "/api/v1";

// Several calls share these descriptions of their responses.
const FAILED: &str = "400 for a bad or unknown parameter, 401 without the token, 502 if the broker cannot be read, 503 if the store does not answer, 507 if it or a quota is full";
const NOT_PENDING: &str = "No such message is pending";
const CANCELLED: &str = "The message was not delivered, and never will be";
const TOO_LATE: &str = "The message may already be on its way, or the broker may deliver it to xdelay again. Nothing was changed";
const SEVERAL: &str = "Several messages have this id, and all is not true. Nothing was changed";
const ONE_STEP: &str =
    "One step of up to 1,000 messages. Repeat the call with next as cursor until next is null";
const STATE_NOW: &str = "The state now";
const NO_EXCHANGE: &str = "Neither the store nor the broker knows this exchange";

pub fn routes(auth: Arc<Auth>) -> Router {
    let (calls, document) = OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(list, publish, cancel_by_id))
        .routes(routes!(show, cancel, reschedule))
        .routes(routes!(cancel_many))
        .routes(routes!(purge_many))
        .routes(routes!(release_many))
        .routes(routes!(reschedule_many))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(policy_calls::list))
        .routes(routes!(
            policy_calls::show,
            policy_calls::set,
            policy_calls::delete
        ))
        .routes(routes!(list_dead))
        .routes(routes!(replay))
        .routes(routes!(export))
        .routes(routes!(import))
        .routes(routes!(describe))
        .split_for_parts();
    let calls = calls
        .fallback(async || {
            let text = "no such call: /api/v1/openapi.json lists them";
            HttpError::new(StatusCode::NOT_FOUND, text)
        })
        .layer(middleware::from_fn_with_state(auth, require_token))
        .with_state(Arc::new(complete_document(document)));
    Router::new().nest(PREFIX, calls)
}

/// Adds what all calls have in common: their prefix, the token and the response to a failure.
fn complete_document(mut document: OpenApi) -> OpenApi {
    document.info = Info::new("xdelay", "1");
    document.info.description =
        Some("Adds, looks at and changes the messages that one xdelay holds.".into());
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", bearer);
    let body = Content::new(Some(Ref::from_schema_name(HttpError::name())));
    let failed = ResponseBuilder::new()
        .description(FAILED)
        .content("application/json", body)
        .build();
    for (path, mut item) in std::mem::take(&mut document.paths.paths) {
        let operations = [
            &mut item.get,
            &mut item.post,
            &mut item.put,
            &mut item.patch,
            &mut item.delete,
        ];
        for operation in operations.into_iter().flatten() {
            operation
                .responses
                .responses
                .insert("default".into(), failed.clone().into());
        }
        document.paths.paths.insert(format!("{PREFIX}{path}"), item);
    }
    document
}

async fn require_token(State(auth): State<Arc<Auth>>, request: Request, next: Next) -> Response {
    if auth.has_bearer_token(request.headers()) {
        let response = auth.admit(request, next, Interface::Api).await;
        return ([(header::CACHE_CONTROL, "no-store")], response).into_response();
    }
    let text = "the admin token is missing or wrong: it is XDELAY_ADMIN_TOKEN, or else in the file admin-token in the data folder, and goes in the header Authorization: Bearer TOKEN";
    let error = HttpError::new(StatusCode::UNAUTHORIZED, text);
    ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

/// Returns this description of the API.
#[utoipa::path(get, path = "/openapi.json", operation_id = "getDescription",
    responses((status = OK, body = Object, description = "OpenAPI 3.1")))]
async fn describe(State(document): State<Arc<OpenApi>>) -> Json<Arc<OpenApi>> {
    Json(document)
}

/// Shows what is pending for each exchange, and whether it is on time.
#[utoipa::path(get, path = "/status", operation_id = "getStatus",
    responses((status = OK, body = Status, description = STATE_NOW)))]
async fn status(admin: Extension<Admin>) -> Result<Json<Status>> {
    Ok(Json(admin.status().await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct ListParameters {
    /// Continues from the `next` of the last answer.
    #[serde(deserialize_with = "query::from_str")]
    #[param(value_type = Option<String>)]
    cursor: Option<Cursor>,
    /// A page has 100 messages by default, and at most 1,000.
    #[serde(deserialize_with = "query::limit")]
    limit: Option<usize>,
}

type ListQuery = Query<FilterParameters, ListParameters>;

/// Lists pending messages by due time.
#[utoipa::path(get, path = "/messages", operation_id = "listMessages", params(ListQuery),
    responses((status = OK, body = Listing, description = "A page. It may be short or empty, and is the last only if next is null")))]
async fn list(admin: Extension<Admin>, Query(filter, page, _): ListQuery) -> Result<Json<Listing>> {
    let limit = page.limit.unwrap_or(LIMIT_DEFAULT);
    Ok(Json(admin.list(&filter.into(), page.cursor, limit).await?))
}

/// A request has one message, or an array of up to 10,000 in at most 24 MiB.
#[derive(ToSchema)]
#[serde(untagged)]
#[expect(
    dead_code,
    clippy::large_enum_variant,
    reason = "it only describes the request"
)]
enum NewMessages<'a> {
    One(NewMessage<'a>),
    Many(Vec<NewMessage<'a>>),
}

/// Delays or schedules messages.
#[utoipa::path(post, path = "/messages", operation_id = "publishMessages", request_body = NewMessages,
    responses((status = CREATED, body = Published, description = "Every message is durable. An array is answered with an array, in the same order"),
        (status = BAD_REQUEST, body = HttpError, description = "A bad message, by its index in an array. Nothing was stored"),
        (status = NOT_FOUND, body = HttpError, description = "The broker has no such exchange or vhost. Nothing was stored"),
        (status = PAYLOAD_TOO_LARGE, body = HttpError, description = "The request is larger than 24 MiB")))]
async fn publish(
    admin: Extension<Admin>,
    _: Query,
    body: Body,
) -> Result<(StatusCode, Json<Published>)> {
    let (json, _memory) = request_body::read(body).await?;
    Ok((StatusCode::CREATED, Json(admin.publish(&json).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct MessagePath {
    /// A receipt has 32 hexadecimal digits.
    receipt: String,
}

/// Shows one message in full.
#[utoipa::path(get, path = "/messages/{receipt}", operation_id = "getMessage", params(MessagePath),
    responses((status = OK, body = Detail, description = "The message"),
        (status = NOT_FOUND, body = HttpError, description = NOT_PENDING)))]
async fn show(admin: Extension<Admin>, path: Path<MessagePath>) -> Result<Json<Detail>> {
    Ok(Json(admin.show(path_receipt(&path.receipt)?).await?))
}

/// Cancels a message.
#[utoipa::path(delete, path = "/messages/{receipt}", operation_id = "cancelMessage", params(MessagePath),
    responses((status = OK, body = Cancelled, description = CANCELLED),
        (status = NOT_FOUND, body = HttpError, description = NOT_PENDING),
        (status = CONFLICT, body = HttpError, description = TOO_LATE)))]
async fn cancel(
    admin: Extension<Admin>,
    path: Path<MessagePath>,
    _: Query,
) -> Result<Json<Cancelled>> {
    Ok(Json(admin.cancel(path_receipt(&path.receipt)?).await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct IdParameters {
    /// Names the message by its x-delay-id.
    #[serde(deserialize_with = "query::name")]
    #[param(required = true)]
    id: Option<String>,
    /// Matches only messages in this vhost.
    #[serde(deserialize_with = "query::name")]
    vhost: Option<String>,
    /// Matches only messages for this exchange. Empty or amq.default means the default exchange.
    #[serde(deserialize_with = "query::exchange")]
    exchange: Option<String>,
    /// Matches only messages with this routing key.
    routing_key: Option<String>,
    /// This flag has to be true when several messages have the id.
    #[serde(deserialize_with = "query::flag")]
    all: bool,
}

/// Cancels a message by its id.
#[utoipa::path(delete, path = "/messages", operation_id = "cancelById", params(IdParameters),
    responses((status = OK, body = Cancelled, description = CANCELLED),
        (status = NOT_FOUND, body = HttpError, description = NOT_PENDING),
        (status = CONFLICT, body = HttpError, description = "Several messages have this id, or one may be on its way or be delivered to xdelay again")))]
async fn cancel_by_id(
    admin: Extension<Admin>,
    Query(given, ..): Query<IdParameters>,
) -> Result<Json<Cancelled>> {
    if given.id.is_none() {
        let text = "give id; to cancel by filter, POST to /api/v1/cancel";
        return Err(HttpError::bad_request(text));
    }
    let (vhost, exchange) = (given.vhost, given.exchange);
    let filter = Filter {
        selection: TargetFilter { vhost, exchange },
        routing_key: given.routing_key,
        id: given.id,
        ..Filter::default()
    };
    Ok(Json(admin.cancel_by_id(&filter, given.all).await?))
}

/// A request gives either `due` or `by`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Patch {
    /// The new due time is RFC 3339 with an offset, a Unix time as a string or a number, now, or a
    /// duration from now such as 30m. It cannot be in the past.
    due: Option<Value>,
    /// Shifts the message by this duration, such as 1h or -30m.
    #[schema(value_type = Option<String>)]
    by: Option<Value>,
}

#[derive(Serialize, ToSchema)]
struct Rescheduled {
    receipt: String,
    #[schema(format = DateTime)]
    due: String,
}

/// Gives a message another due time.
#[utoipa::path(patch, path = "/messages/{receipt}", operation_id = "moveMessage", params(MessagePath),
    request_body = Patch,
    responses((status = OK, body = Rescheduled, description = "The message is moved, and keeps its receipt"),
        (status = NOT_FOUND, body = HttpError, description = NOT_PENDING),
        (status = CONFLICT, body = HttpError, description = TOO_LATE)))]
async fn reschedule(
    admin: Extension<Admin>,
    path: Path<MessagePath>,
    _: Query,
    body: Bytes,
) -> Result<Json<Rescheduled>> {
    // The content type is ignored, since `curl -d` claims to send a form.
    let Patch { due, by } = serde_json::from_slice(&body).map_err(|error| {
        HttpError::bad_request(format!(
            r#"give {{"due": TIME}} or {{"by": DURATION}}: {error}"#
        ))
    })?;
    let text = |value| match value {
        Value::String(text) => text,
        other => other.to_string(),
    };
    let how = Move::parse(due.map(text).as_deref(), by.map(text).as_deref())?;
    let receipt = path_receipt(&path.receipt)?;
    Ok(Json(Rescheduled {
        due: admin.reschedule(receipt, how).await?,
        receipt: receipt.to_string(),
    }))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct CursorParameter {
    /// Continues from the `next` of the last answer.
    #[serde(deserialize_with = "query::from_str")]
    #[param(value_type = Option<String>)]
    cursor: Option<ChangeCursor>,
}

type ChangeQuery = Query<FilterParameters, BulkParameters, CursorParameter>;

/// Removes the matching messages that are certain not to have been delivered.
#[utoipa::path(post, path = "/cancel", operation_id = "cancelMessages", params(ChangeQuery),
    responses((status = OK, body = ChangeReport, description = ONE_STEP),
        (status = CONFLICT, body = HttpError, description = SEVERAL)))]
async fn cancel_many(admin: Extension<Admin>, query: ChangeQuery) -> Result<Json<ChangeReport>> {
    change_many(&admin, Change::Cancel, query).await
}

/// Removes the matching messages, including those that are in doubt.
#[utoipa::path(post, path = "/purge", operation_id = "purgeMessages", params(ChangeQuery),
    responses((status = OK, body = ChangeReport, description = ONE_STEP),
        (status = CONFLICT, body = HttpError, description = SEVERAL)))]
async fn purge_many(admin: Extension<Admin>, query: ChangeQuery) -> Result<Json<ChangeReport>> {
    change_many(&admin, Change::Purge, query).await
}

/// Makes the matching messages due now.
#[utoipa::path(post, path = "/release", operation_id = "releaseMessages", params(ChangeQuery),
    responses((status = OK, body = ChangeReport, description = ONE_STEP),
        (status = CONFLICT, body = HttpError, description = SEVERAL)))]
async fn release_many(admin: Extension<Admin>, query: ChangeQuery) -> Result<Json<ChangeReport>> {
    change_many(&admin, Change::Release, query).await
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct RescheduleParameters {
    /// The new due time is RFC 3339 with an offset, or a Unix time. It has to be the same instant
    /// in each step, and cannot be in the past.
    due: Option<String>,
    /// Shifts each message by this duration, such as 1h or -30m, in place of due. The first steps
    /// only check the messages.
    by: Option<String>,
    /// Continues from the `next` of the last answer.
    #[serde(deserialize_with = "query::from_str")]
    #[param(value_type = Option<String>)]
    cursor: Option<ChangeCursor>,
}

type RescheduleQuery = Query<FilterParameters, BulkParameters, RescheduleParameters>;

/// Gives the matching messages another due time.
#[utoipa::path(post, path = "/reschedule", operation_id = "moveMessages", params(RescheduleQuery),
    responses((status = OK, body = ChangeReport, description = ONE_STEP),
        (status = CONFLICT, body = HttpError, description = SEVERAL)))]
async fn reschedule_many(
    admin: Extension<Admin>,
    query: RescheduleQuery,
) -> Result<Json<ChangeReport>> {
    let Query(filter, bulk, RescheduleParameters { due, by, cursor }) = query;
    let change = Change::Reschedule(Move::parse(due.as_deref(), by.as_deref())?);
    change_many(
        &admin,
        change,
        Query(filter, bulk, CursorParameter { cursor }),
    )
    .await
}

async fn change_many(
    admin: &Admin,
    change: Change,
    query: ChangeQuery,
) -> Result<Json<ChangeReport>> {
    let Query(filter, bulk, CursorParameter { cursor }) = query;
    let (filter, cursor) = (Filter::from(filter), cursor.unwrap_or_default());
    let flags = bulk.check(filter != Filter::default())?;
    Ok(Json(
        admin.change_page(change, &filter, cursor, flags).await?,
    ))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct PauseParameters {
    /// Names the one exchange, with empty or amq.default for the default exchange. Without it, the
    /// call is for all exchanges.
    #[serde(deserialize_with = "query::exchange")]
    exchange: Option<String>,
    /// Names the exchange's vhost. The default is the one vhost that has the exchange.
    #[serde(deserialize_with = "query::name")]
    vhost: Option<String>,
}

impl PauseParameters {
    /// Returns `None` if the call is for all exchanges.
    fn exchange(self) -> Result<Option<NamedExchange>> {
        match (self.vhost, self.exchange) {
            (Some(_), None) => Err(HttpError::bad_request(
                "give an exchange too, or neither for all",
            )),
            (vhost, exchange) => Ok(exchange.map(|name| NamedExchange { vhost, name })),
        }
    }
}

/// Holds back releases, also across restarts.
#[utoipa::path(post, path = "/pause", params(PauseParameters),
    responses((status = OK, body = PauseReport, description = STATE_NOW),
        (status = NOT_FOUND, body = HttpError, description = NO_EXCHANGE),
        (status = CONFLICT, body = HttpError, description = "Several vhosts have this exchange")))]
async fn pause(
    admin: Extension<Admin>,
    Query(given, ..): Query<PauseParameters>,
) -> Result<Json<PauseReport>> {
    Ok(Json(admin.pause(given.exchange()?).await?))
}

/// Ends every pause, or the pause of one exchange.
#[utoipa::path(post, path = "/resume", params(PauseParameters),
    responses((status = OK, body = PauseReport, description = STATE_NOW),
        (status = NOT_FOUND, body = HttpError, description = NO_EXCHANGE),
        (status = CONFLICT, body = HttpError, description = "Several vhosts have this exchange, or all exchanges are paused")))]
async fn resume(
    admin: Extension<Admin>,
    Query(given, ..): Query<PauseParameters>,
) -> Result<Json<PauseReport>> {
    Ok(Json(admin.resume(given.exchange()?).await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct DeadParameters {
    /// Matches only dead letters with this x-delayed-reason.
    #[serde(deserialize_with = "query::reason")]
    #[param(value_type = Option<String>)]
    reason: Option<Reason>,
    /// A call takes at most 10,000 dead letters. By default a list takes 100, a replay takes
    /// 10,000, and a dry run counts them all.
    #[serde(deserialize_with = "query::limit")]
    limit: Option<usize>,
}

type DeadQuery = Query<FilterParameters, DeadParameters>;
type ReplayQuery = Query<FilterParameters, DeadParameters, BulkParameters>;

/// Lists the first dead letters that match, which stay in their queue.
#[utoipa::path(get, path = "/dead", operation_id = "listDeadLetters", params(DeadQuery),
    responses((status = OK, body = DeadListing, description = "The first dead letters that match")))]
async fn list_dead(admin: Extension<Admin>, query: DeadQuery) -> Result<Json<DeadListing>> {
    let Query(filter, DeadParameters { reason, limit }, _) = query;
    let (common, limit) = (filter.into(), limit.unwrap_or(LIMIT_DEFAULT));
    Ok(Json(
        admin
            .list_dead(DeadFilter { common, reason }, limit)
            .await?,
    ))
}

/// Sends the matching dead letters to their targets again.
#[utoipa::path(post, path = "/dead/replay", operation_id = "replayDeadLetters", params(ReplayQuery),
    responses((status = OK, body = ReplayReport, description = "Repeat the call while more is true"),
        (status = CONFLICT, body = HttpError, description = SEVERAL)))]
async fn replay(admin: Extension<Admin>, query: ReplayQuery) -> Result<Json<ReplayReport>> {
    let Query(filter, DeadParameters { reason, limit }, bulk) = query;
    let common = filter.into();
    let filter = DeadFilter { common, reason };
    let flags = bulk.check(filter != DeadFilter::default())?;
    Ok(Json(admin.replay(filter, limit, flags).await?))
}

/// Exports the marks, the policies, and every message that was pending at one instant.
#[utoipa::path(get, path = "/export",
    responses((status = OK, body = String, content_type = "application/jsonl",
        description = r#"JSON Lines, the first being {"xdelay_export":1}. If the export fails midway, the connection breaks off"#)))]
async fn export(admin: Extension<Admin>, _: Query) -> impl IntoResponse {
    let lines = Body::from_stream(admin.export());
    ([(header::CONTENT_TYPE, "application/jsonl")], lines)
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct ImportParameters {
    /// Pauses all releases before the import. The default is true.
    #[serde(deserialize_with = "query::flag")]
    pause: Option<bool>,
    /// Limits the bytes of a message whose line does not start with its size. The limit is 16 MiB
    /// by default, and never less.
    #[serde(deserialize_with = "query::from_str")]
    max_message_bytes: Option<u64>,
    /// Changes nothing, and only checks the lines.
    #[serde(deserialize_with = "query::flag")]
    dry_run: bool,
}

/// Adds the messages of an export.
#[utoipa::path(post, path = "/import", params(ImportParameters),
    request_body(content = String, content_type = "application/jsonl", description = r#"JSON Lines, the first being {"xdelay_export":1}"#),
    responses((status = OK, body = Imported, description = "Every line was read"),
        (status = BAD_REQUEST, body = HttpError, description = "A bad line, by its number. The lines before it are imported")))]
async fn import(
    admin: Extension<Admin>,
    Query(given, ..): Query<ImportParameters>,
    body: Body,
) -> Result<Json<Imported>> {
    let options = ImportOptions {
        pause: given.pause.unwrap_or(true),
        dry_run: given.dry_run,
        max_message_bytes: given.max_message_bytes,
    };
    let mut lines = body.into_data_stream().fuse();
    let imported = admin.import(options, &mut lines).await;
    if imported.is_err() {
        // A client that is still sending would lose the answer if the connection closed now.
        tokio::spawn(async move { while let Some(Ok(_)) = lines.next().await {} });
    }
    Ok(Json(imported?))
}
