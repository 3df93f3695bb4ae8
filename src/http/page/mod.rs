//! The built-in page. It is plain HTML with forms, and its policy lets no script run.

mod session;
mod timeline;

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Form, Router, middleware};

use super::api;
use super::token::Token;
use crate::admin::dead::{self, DeadFilter, DeadListing};
use crate::admin::error::Error;
use crate::admin::filter::{Filter, Parameters, shown};
use crate::admin::status::{self, Status, TargetStatus};
use crate::admin::view::{Content, Detail, Listing, format_duration, relative};
use crate::admin::{changes, listing};
use crate::context::Context;
use crate::store::MessageKey;
use session::Site;
use timeline::Timeline;

const ROWS: usize = 25;
/// The failing exchanges, and then those with the most messages. `xdelay status` has them all.
const TARGETS_MAX: usize = 100;
const BODY_MAX: usize = 64 << 10;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

type Shared = State<Arc<Site>>;
type Submitted = Form<Vec<(String, String)>>;
type Answer = Result<Response, Problem>;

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

#[derive(Template)]
#[template(path = "problem.html")]
struct Problem {
    error: Error,
}

pub fn routes(context: Arc<Context>, token: Token) -> Router {
    let site = Arc::new(Site { context, token });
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
        .route("/sign-out", post(session::sign_out))
        .route_layer(middleware::from_fn_with_state(site.clone(), session::guard))
        .route("/sign-in", get(Redirect::to("/")).post(session::sign_in))
        .route_layer(middleware::map_response(harden))
        .with_state(site)
}

async fn overview(State(site): Shared, parameters: Parameters) -> Answer {
    let (context, mut parameters) = (&site.context, parameters.trimmed());
    let (filter, from) = (parameters.filter()?, parameters.cursor()?);
    let notice = match parameters.text("done")?.as_deref() {
        Some("cancel") => Some("The message is cancelled, and will not be delivered."),
        Some("release") => Some("The message is due now."),
        _ => None,
    };
    let range = parameters.text("range")?;
    let mut status = status::status(context).await?;
    let (timeline, listing) = tokio::try_join!(
        Timeline::load(&context.store, &filter.selection, range.as_deref(), &status),
        listing::list(&context.store, &filter, from, ROWS),
    )?;
    status
        .targets
        .sort_by_key(|target| std::cmp::Reverse((target.failing, target.pending_messages)));
    let more_targets = status.targets.len().saturating_sub(TARGETS_MAX);
    status.targets.truncate(TARGETS_MAX);
    Ok(render(&Overview {
        status,
        more_targets,
        timeline,
        filter,
        listing,
        notice,
    }))
}

async fn message(State(site): Shared, Path(receipt): Path<String>) -> Answer {
    Ok(render(&MessagePage {
        detail: listing::show(&site.context.store, api::receipt(&receipt)?).await?,
        proof: site.proof(),
    }))
}

async fn cancel(State(site): Shared, Path(receipt): Path<String>, form: Submitted) -> Answer {
    site.check(form)?;
    changes::cancel(
        &site.context,
        vec![MessageKey::Receipt(api::receipt(&receipt)?)],
    )
    .await?;
    Ok(Redirect::to("/?done=cancel").into_response())
}

async fn release(State(site): Shared, Path(receipt): Path<String>, form: Submitted) -> Answer {
    site.check(form)?;
    changes::release(&site.context, api::receipt(&receipt)?).await?;
    Ok(Redirect::to("/?done=release").into_response())
}

async fn dead_letters(State(site): Shared, parameters: Parameters) -> Answer {
    let mut parameters = parameters.trimmed();
    let filter = DeadFilter::take(&mut parameters)?;
    Ok(render(&DeadPage {
        replayed: parameters.take("replayed", str::parse)?,
        skipped: parameters.take("skipped", str::parse)?.unwrap_or(0),
        listing: dead::list(site.context.clone(), filter.clone(), 4 * ROWS).await?,
        filter,
        proof: site.proof(),
    }))
}

async fn replay(State(site): Shared, form: Submitted) -> Answer {
    let mut parameters = site.check(form)?;
    let filter = DeadFilter::take(&mut parameters)?;
    let scope = changes::BulkFlags {
        all: parameters.flag("all")? == Some(true),
        dry_run: false,
    };
    parameters.finish()?;
    let report = dead::replay(site.context.clone(), filter, dead::LETTERS_MAX, scope).await?;
    let (replayed, skipped) = (report.replayed, report.skipped);
    Ok(Redirect::to(&format!("/dead?replayed={replayed}&skipped={skipped}")).into_response())
}

fn render(page: &impl Template) -> Response {
    match page.render() {
        Ok(html) => Html(html).into_response(),
        Err(error) => Error::new(StatusCode::INTERNAL_SERVER_ERROR, error).into_response(),
    }
}

impl Overview {
    fn next_page(&self) -> Option<String> {
        let mut parameters = self.filter.parameters();
        parameters.push(("cursor", self.listing.next.clone()?));
        Some(link("/", parameters))
    }
}

impl TargetStatus {
    fn link(&self) -> String {
        let parameters = [
            ("vhost", self.vhost.clone()),
            ("exchange", shown(&self.exchange)),
        ];
        link("/", parameters.into())
    }
}

impl Content {
    fn excerpt(&self) -> (&str, bool) {
        let body = self.body.as_ref().or(self.body_base64.as_ref());
        let body = body.map_or("", String::as_str);
        let end = body.floor_char_boundary(BODY_MAX);
        (&body[..end], end < body.len())
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self { error }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.error.status, render(&self)).into_response()
    }
}

fn link(path: &str, parameters: Vec<(&str, String)>) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    format!("{path}?{}", query.extend_pairs(parameters).finish())
}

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
