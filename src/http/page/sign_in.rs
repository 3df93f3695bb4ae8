//! Signs a browser in to the page, and checks that a submitted form came from the page. The
//! sidecar keeps no state for either, so any instance with the token serves any browser.
//!
//! A browser sends a cookie to every port of a host. So the cookie is not the token but a signed
//! expiry time, and the API does not accept it.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use serde::Deserialize;
use tokio::time::timeout;
use utoipa::IntoParams;

use super::html::{Result, render};
use crate::admin::{Caller, Interface};
use crate::clock;
use crate::http::auth::Auth;
use crate::http::connection::HttpConnection;
use crate::http::error::HttpError;
use crate::http::query::{self, Pairs};

const COOKIE_SECONDS: u64 = 12 * 3600;
/// A form's proof is the signature of this text.
const FORM_PROOF_TEXT: &str = "form";
/// The sign-in form is the only body that is read without the token, so it has tight limits.
const SIGN_IN_BYTES_MAX: usize = 8 << 10;
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Template)]
#[template(path = "sign-in.html")]
struct SignInPage {
    refused: bool,
}

#[derive(Deserialize, IntoParams)]
struct ProofField {
    proof: Option<String>,
}

/// Returns the hidden value by which a form shows that it came from this page and no other site.
pub fn form_proof(auth: &Auth) -> String {
    auth.token.sign(FORM_PROOF_TEXT)
}

/// Checks a form's proof, and returns the form's other fields.
pub fn check_form(auth: &Auth, Form(mut fields): Form<Pairs>) -> Result<Pairs> {
    let ProofField { proof } = query::take(&mut fields)?;
    if auth
        .token
        .verify(FORM_PROOF_TEXT, &proof.unwrap_or_default())
    {
        return Ok(fields);
    }
    let text = "this form is not from this page: load the page again";
    Err(HttpError::new(StatusCode::FORBIDDEN, text).into())
}

pub async fn require_sign_in(
    State(auth): State<Arc<Auth>>,
    request: Request,
    next: Next,
) -> Response {
    let lines = request.headers().get_all(header::COOKIE).iter();
    let is_signed_in = lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'))
        .any(|cookie| check_cookie(&auth, &String::from_utf8_lossy(cookie)).is_some());
    if !is_signed_in && !auth.has_bearer_token(request.headers()) {
        return ask_for_token(false);
    }
    auth.admit(request, next, Interface::Page).await
}

pub async fn sign_in(
    State(auth): State<Arc<Auth>>,
    connection: Extension<Arc<HttpConnection>>,
    mut request: Request,
) -> Response {
    DefaultBodyLimit::max(SIGN_IN_BYTES_MAX).apply(&mut request);
    let fields = match timeout(SIGN_IN_TIMEOUT, Form::<Pairs>::from_request(request, &())).await {
        Ok(Ok(Form(fields))) => fields,
        Ok(Err(rejection)) => return rejection.into_response(),
        Err(_) => return (StatusCode::REQUEST_TIMEOUT, "the form took too long\n").into_response(),
    };
    let (interface, address) = (Interface::Page, connection.address);
    let _span = Caller { interface, address }.span().entered();
    let is_token = |(name, value): &(String, String)| name == "token" && auth.token.matches(value);
    if !fields.iter().any(is_token) {
        tracing::warn!("someone gave the page a wrong token");
        return ask_for_token(true);
    }
    tracing::info!(act = "sign-in", "an operator signed in to the page");
    let end_ms = (clock::now_ms() + COOKIE_SECONDS * 1000).to_string();
    let cookie = format!("{end_ms}.{}", auth.token.sign(&end_ms));
    redirect_with_cookie(&auth, &cookie, COOKIE_SECONDS)
}

pub async fn sign_out(State(auth): State<Arc<Auth>>) -> Response {
    redirect_with_cookie(&auth, "", 0)
}

/// Returns `Some` if the cookie is this sidecar's, is signed with its token and has not expired.
fn check_cookie(auth: &Auth, cookie: &str) -> Option<()> {
    let value = cookie.trim().strip_prefix(&auth.cookie_name())?;
    let (end_ms, signature) = value.strip_prefix('=')?.split_once('.')?;
    let is_current = end_ms.parse::<u64>().ok()? > clock::now_ms();
    (is_current && auth.token.verify(end_ms, signature)).then_some(())
}

fn redirect_with_cookie(auth: &Auth, value: &str, seconds: u64) -> Response {
    let name = auth.cookie_name();
    let cookie = format!("{name}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict");
    ([(header::SET_COOKIE, cookie)], Redirect::to("/")).into_response()
}

fn ask_for_token(refused: bool) -> Response {
    let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
    let page = render(&SignInPage { refused });
    (StatusCode::UNAUTHORIZED, challenge, page).into_response()
}
