//! Serves the built-in page. The page is plain HTML with forms, and its policy lets no script run.

mod html;
mod sign_in;
mod timeline;

use std::cmp::Reverse;
use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, State};
use axum::http::{Uri, header};
use axum::response::{Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Form, Router, middleware};
use serde::Deserialize;
use utoipa::IntoParams;

use super::auth::Auth;
use super::query::{self, FilterParameters, Pairs, path_receipt};
use crate::admin::change_pending::BulkFlags;
use crate::admin::dead::DeadListing;
use crate::admin::filter::{Cursor, DeadFilter, Filter, shown};
use crate::admin::status::{Status, TargetStatus};
use crate::admin::view::{Content, Detail, Listing, format_duration, relative};
use crate::admin::{Admin, ErrorKind};
use crate::message::Reason;
use html::{Result, overview_link, render};
use sign_in::{check_form, form_proof};
use timeline::Timeline;

const ROWS: usize = 25;
/// The overview shows at most this many targets: first the failing ones, and then those with the
/// most messages. `xdelay status` shows them all.
const TARGETS_MAX: usize = 100;
const BODY_MAX: usize = 64 << 10;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    status: Status,
    more_targets: usize,
    timeline: Timeline,
    filter: Filter,
    listing: Listing,
    notice: Option<&'static str>,
}

#[derive(Template)]
#[template(path = "message.html")]
struct MessagePage {
    detail: Detail,
    proof: String,
}

#[derive(Template)]
#[template(path = "dead.html")]
struct DeadPage {
    listing: DeadListing,
    filter: DeadFilter,
    replayed: Option<u64>,
    skipped: u64,
    proof: String,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
struct OverviewParameters {
    #[serde(deserialize_with = "query::from_str")]
    #[param(value_type = Option<String>)]
    cursor: Option<Cursor>,
    /// The redirect after a cancel or a release names that act here.
    done: Option<String>,
    range: Option<String>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
struct DeadParameters {
    #[serde(deserialize_with = "query::reason")]
    #[param(value_type = Option<String>)]
    reason: Option<Reason>,
    /// The redirect after a replay gives its two counts here.
    #[serde(deserialize_with = "query::from_str")]
    replayed: Option<u64>,
    #[serde(deserialize_with = "query::from_str")]
    skipped: Option<u64>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
struct ReplayFields {
    #[serde(deserialize_with = "query::reason")]
    #[param(value_type = Option<String>)]
    reason: Option<Reason>,
    #[serde(deserialize_with = "query::flag")]
    all: bool,
}

pub fn routes(auth: Arc<Auth>) -> Router {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let harden = move |response: Response| std::future::ready((headers.clone(), response));
    Router::new()
        .route("/", get(overview))
        .route("/messages/{receipt}", get(message))
        .route("/messages/{receipt}/cancel", post(cancel))
        .route("/messages/{receipt}/release", post(release))
        .route("/dead", get(dead_letters).post(replay))
        .route("/sign-out", post(sign_in::sign_out))
        .route_layer(middleware::from_fn_with_state(
            auth.clone(),
            sign_in::require_sign_in,
        ))
        .route("/sign-in", get(Redirect::to("/")).post(sign_in::sign_in))
        .route_layer(middleware::map_response(harden))
        .with_state(auth)
}

async fn overview(admin: Extension<Admin>, uri: Uri) -> Result<Response> {
    let mut pairs = search_fields(&uri);
    let filter: Filter = query::take::<FilterParameters>(&mut pairs)?.into();
    let given: OverviewParameters = query::take(&mut pairs)?;
    let notice = match given.done.as_deref() {
        Some("cancel") => Some("The message is cancelled, and will not be delivered."),
        Some("release") => Some("The message is due now."),
        _ => None,
    };
    let mut status = admin.status().await?;
    let (timeline, listing) = tokio::try_join!(
        Timeline::load(&admin, &filter.selection, given.range.as_deref(), &status),
        async { Ok(admin.list(&filter, given.cursor, ROWS).await?) },
    )?;
    let targets = &mut status.targets;
    targets.sort_by_key(|target| Reverse((target.failing, target.pending_messages)));
    let more_targets = targets.len().saturating_sub(TARGETS_MAX);
    targets.truncate(TARGETS_MAX);
    Ok(render(&Overview {
        status,
        more_targets,
        timeline,
        filter,
        listing,
        notice,
    }))
}

async fn message(
    auth: State<Arc<Auth>>,
    admin: Extension<Admin>,
    path: Path<String>,
) -> Result<Response> {
    Ok(render(&MessagePage {
        detail: admin.show(path_receipt(&path)?).await?,
        proof: form_proof(&auth),
    }))
}

async fn cancel(
    auth: State<Arc<Auth>>,
    admin: Extension<Admin>,
    path: Path<String>,
    form: Form<Pairs>,
) -> Result<Redirect> {
    let mut pairs = check_form(&auth, form)?;
    // The form of a schedule names its id, because the run that the page shows may have gone since.
    let schedule: Filter = query::take::<FilterParameters>(&mut pairs)?.into();
    match admin.cancel(path_receipt(&path)?).await {
        Err(error) if error.kind == ErrorKind::NotFound && schedule.id.is_some() => {
            admin.cancel_by_id(&schedule, false).await?
        }
        cancelled => cancelled?,
    };
    Ok(Redirect::to("/?done=cancel"))
}

async fn release(
    auth: State<Arc<Auth>>,
    admin: Extension<Admin>,
    path: Path<String>,
    form: Form<Pairs>,
) -> Result<Redirect> {
    check_form(&auth, form)?;
    admin.release(path_receipt(&path)?).await?;
    Ok(Redirect::to("/?done=release"))
}

async fn dead_letters(
    auth: State<Arc<Auth>>,
    admin: Extension<Admin>,
    uri: Uri,
) -> Result<Response> {
    let mut pairs = search_fields(&uri);
    let common = query::take::<FilterParameters>(&mut pairs)?.into();
    let given: DeadParameters = query::take(&mut pairs)?;
    let reason = given.reason;
    let filter = DeadFilter { common, reason };
    Ok(render(&DeadPage {
        replayed: given.replayed,
        skipped: given.skipped.unwrap_or(0),
        listing: admin.list_dead(filter.clone(), 4 * ROWS).await?,
        filter,
        proof: form_proof(&auth),
    }))
}

async fn replay(
    auth: State<Arc<Auth>>,
    admin: Extension<Admin>,
    form: Form<Pairs>,
) -> Result<Redirect> {
    let mut pairs = check_form(&auth, form)?;
    let common = query::take::<FilterParameters>(&mut pairs)?.into();
    let ReplayFields { reason, all } = query::take(&mut pairs)?;
    query::ensure_none_left(&pairs)?;
    let (filter, dry_run) = (DeadFilter { common, reason }, false);
    let report = admin
        .replay(filter, None, BulkFlags { all, dry_run })
        .await?;
    let (replayed, skipped) = (report.replayed, report.skipped);
    Ok(Redirect::to(&format!(
        "/dead?replayed={replayed}&skipped={skipped}"
    )))
}

/// Returns the query's values as typed into a search form: trimmed, and without the blank ones.
fn search_fields(uri: &Uri) -> Pairs {
    let pairs = query::query_pairs(uri).into_iter();
    let trimmed = pairs.map(|(name, value)| (name, value.trim().to_owned()));
    trimmed.filter(|(_, value)| !value.is_empty()).collect()
}

impl Overview {
    fn next_page(&self) -> Option<String> {
        let mut parameters = self.filter.parameters();
        parameters.push(("cursor", self.listing.next.clone()?));
        Some(overview_link(parameters))
    }
}

impl TargetStatus {
    fn link(&self) -> String {
        let parameters = [
            ("vhost", self.vhost.clone()),
            ("exchange", shown(&self.exchange)),
        ];
        overview_link(parameters.into())
    }
}

impl Content {
    /// Returns the start of the body, and whether any of it is left out.
    fn excerpt(&self) -> (&str, bool) {
        let body = self.body.as_ref().or(self.body_base64.as_ref());
        let body = body.map_or("", String::as_str);
        let end = body.floor_char_boundary(BODY_MAX);
        (&body[..end], end < body.len())
    }
}

// The templates call the functions below.

fn count(number: &u64) -> indicatif::HumanCount {
    indicatif::HumanCount(*number)
}

fn size(bytes: &u64) -> bytesize::ByteSize {
    bytesize::ByteSize(*bytes)
}

fn lag(overdue_ms: &u64) -> String {
    match overdue_ms {
        0 => "none".into(),
        _ => format_duration(*overdue_ms),
    }
}
