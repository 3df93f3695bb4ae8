//! Signing in to the page. No session is kept, so any instance with the token serves any browser.
//!
//! A browser sends a cookie to every port of a host. So the cookie is not the token: it expires,
//! and the API does not take it.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::Form;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use tokio::time::timeout;

use super::{Shared, Submitted, render};
use crate::admin::error::{Error, Result};
use crate::admin::filter::Parameters;
use crate::clock;
use crate::context::Context;
use crate::http::port;
use crate::http::token::Token;

const LIFE_SECONDS: u64 = 12 * 3600;
const FORM_CLAIM: &str = "form";
/// The form for signing in is the only body that is read without the token.
const SIGN_IN_BYTES_MAX: usize = 8 << 10;
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Site {
    pub context: Arc<Context>,
    pub token: Token,
}

#[derive(Template)]
#[template(path = "sign-in.html")]
struct SignIn {
    refused: bool,
}

impl Site {
    /// Goes into each form, to show that it came from this page and not from another site.
    pub fn proof(&self) -> String {
        self.token.sign(FORM_CLAIM)
    }

    /// The form's other fields, if it has the proof.
    pub fn check(&self, Form(fields): Submitted) -> Result<Parameters> {
        let mut parameters = Parameters(fields);
        let proof = parameters.text("proof")?.unwrap_or_default();
        match self.token.verify(FORM_CLAIM, &proof) {
            true => Ok(parameters),
            false => Err(Error::new(
                StatusCode::FORBIDDEN,
                "this form is not from this page: load the page again",
            )),
        }
    }

    /// Sidecars on one host must not sign each other out.
    fn cookie_name(&self) -> String {
        format!("xdelay-{:08x}", self.context.store.id() as u32)
    }

    fn admits(&self, cookie: &str) -> Option<()> {
        let value = cookie.trim().strip_prefix(&self.cookie_name())?;
        let (end_ms, proof) = value.strip_prefix('=')?.split_once('.')?;
        let is_alive = end_ms.parse::<u64>().ok()? > clock::now_ms();
        (is_alive && self.token.verify(end_ms, proof)).then_some(())
    }

    fn go_home(&self, cookie: &str, seconds: u64) -> Response {
        let name = self.cookie_name();
        let cookie =
            format!("{name}={cookie}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict");
        ([(header::SET_COOKIE, cookie)], Redirect::to("/")).into_response()
    }
}

pub async fn guard(State(site): Shared, request: Request, next: Next) -> Response {
    let signed_in = request
        .headers()
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'))
        .any(|cookie| site.admits(&String::from_utf8_lossy(cookie)).is_some());
    if !signed_in && !site.token.is_in(request.headers()) {
        return ask(false);
    }
    port::exempt_from_eviction(&request);
    next.run(request).await
}

pub async fn sign_in(State(site): Shared, mut request: Request) -> Response {
    DefaultBodyLimit::max(SIGN_IN_BYTES_MAX).apply(&mut request);
    let fields = match timeout(SIGN_IN_TIMEOUT, Submitted::from_request(request, &())).await {
        Ok(Ok(Form(fields))) => fields,
        Ok(Err(rejection)) => return rejection.into_response(),
        Err(_) => return (StatusCode::REQUEST_TIMEOUT, "the form took too long\n").into_response(),
    };
    if !fields
        .iter()
        .any(|(name, value)| name == "token" && site.token.matches(value))
    {
        tracing::warn!("someone gave the page a wrong token");
        return ask(true);
    }
    tracing::info!(act = "sign-in", "an operator signed in to the page");
    let end_ms = (clock::now_ms() + LIFE_SECONDS * 1000).to_string();
    let cookie = format!("{end_ms}.{}", site.token.sign(&end_ms));
    site.go_home(&cookie, LIFE_SECONDS)
}

pub async fn sign_out(State(site): Shared) -> Response {
    site.go_home("", 0)
}

fn ask(refused: bool) -> Response {
    let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
    (
        StatusCode::UNAUTHORIZED,
        challenge,
        render(&SignIn { refused }),
    )
        .into_response()
}
