//! Decides who is behind a request, and hands that caller's operations to the handler.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tracing::Instrument;

use super::connection::HttpConnection;
use super::token::Token;
use crate::admin::{Admin, Caller, Interface};
use crate::context::Context;

pub struct Auth {
    pub token: Token,
    context: Arc<Context>,
}

impl Auth {
    pub fn new(context: Arc<Context>, token: Token) -> Self {
        Self { token, context }
    }

    pub fn has_bearer_token(&self, headers: &HeaderMap) -> bool {
        let value = headers.get(header::AUTHORIZATION);
        let parts = value.and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        parts.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && self.token.matches(given)
        })
    }

    /// Serves a request that has shown its credentials: its connection is no longer evicted, and
    /// its handler can extract an [`Admin`]. A handler has no other way to reach an operation.
    pub async fn admit(&self, mut request: Request, next: Next, interface: Interface) -> Response {
        let Some(connection) = request.extensions().get::<Arc<HttpConnection>>() else {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        };
        connection.exempt_from_eviction();
        let address = connection.address;
        let caller = Caller { interface, address };
        let admin = Admin::new(self.context.clone(), caller);
        request.extensions_mut().insert(admin);
        next.run(request).instrument(caller.span()).await
    }

    /// Names the page's cookie after the store, so that sidecars on one host do not sign each
    /// other out.
    pub fn cookie_name(&self) -> String {
        format!("xdelay-{:08x}", self.context.store.id() as u32)
    }
}
