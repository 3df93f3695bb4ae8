//! Serving the HTTP port's connections, within limits: they share the process's memory and file
//! descriptors with the store and the gateway.
//!
//! No connection is refused, or a probe could be. Instead a new one evicts the connection that has
//! gone longest without a new request, unless that one has shown the token.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::serve::Listener;
use futures_util::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::token::Token;
use super::{api, health, metrics, page};
use crate::context::Context;
use crate::eviction::{BudgetShare, EvictingBudget};
use crate::thread_priority::Priority;

/// The most that a connection buffers, which also limits a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
const ANONYMOUS_MAX: usize = 256;
/// Any more connections that show the token are served as anonymous ones.
const AUTHENTICATED_MAX: usize = 128;
/// A connection that brings no request for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Each request carries its connection as an extension.
struct HttpConnection {
    anonymous: Arc<EvictingBudget>,
    authenticated: Arc<Semaphore>,
    evicted: CancellationToken,
    slot: Mutex<ConnectionSlot>,
}

enum ConnectionSlot {
    Anonymous(Option<BudgetShare>),
    Authenticated { _permit: OwnedSemaphorePermit },
}

/// Keeps the connection of a request that has shown the token from being evicted.
pub fn exempt_from_eviction(request: &Request) {
    if let Some(connection) = request.extensions().get::<Arc<HttpConnection>>()
        && let standing @ ConnectionSlot::Anonymous(_) = &mut *connection.slot.lock()
        && let Ok(_permit) = connection.authenticated.clone().try_acquire_owned()
    {
        *standing = ConnectionSlot::Authenticated { _permit };
    }
}

impl HttpConnection {
    /// Makes an anonymous connection the last to be evicted, and counts the response that it holds.
    fn renew(&self, response_bytes: usize) {
        if let ConnectionSlot::Anonymous(share) = &mut *self.slot.lock() {
            *share = None;
            let bytes = BUFFER_BYTES + response_bytes;
            *share = Some(self.anonymous.share(bytes, self.evicted.clone()));
        }
    }
}

/// Serves until the process ends, on threads of its own: an export or an import keeps them busy.
pub fn serve(context: Arc<Context>, token: Token, listener: TcpListener) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("admin")
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener.into_std()?)?
    };
    let run = move || {
        Priority::Bulk.apply_to_this_thread();
        runtime.block_on(accept(context, token, listener));
    };
    thread::Builder::new()
        .name("admin".into())
        .spawn(run)
        .map(drop)
}

async fn accept(context: Arc<Context>, token: Token, mut listener: TcpListener) {
    let routes = health::routes(context.clone())
        .merge(metrics::routes(context.clone()))
        .merge(api::routes(token.clone()).with_state(context.clone()))
        .merge(page::routes(context, token));
    let anonymous = EvictingBudget::oldest_first(ANONYMOUS_MAX * BUFFER_BYTES);
    let authenticated = Arc::new(Semaphore::new(AUTHENTICATED_MAX));
    loop {
        let (socket, caller) = Listener::accept(&mut listener).await;
        let connection = Arc::new(HttpConnection {
            anonymous: anonymous.clone(),
            authenticated: authenticated.clone(),
            evicted: CancellationToken::new(),
            slot: ConnectionSlot::Anonymous(None).into(),
        });
        connection.renew(0);
        // The span puts the caller's address on the log line of whatever it does.
        let span = tracing::info_span!("admin", %caller);
        tokio::spawn(serve_connection(routes.clone(), socket, connection).instrument(span));
        // The new connection gets to read its request before a burst of others can evict it.
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(routes: Router, socket: TcpStream, connection: Arc<HttpConnection>) {
    let _ = socket.set_nodelay(true);
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: Request<hyper::body::Incoming>| {
        connection.renew(0);
        request.extensions_mut().insert(connection.clone());
        routes.call(request).inspect_ok(|response| {
            connection.renew(response.body().size_hint().lower() as usize);
        })
    });
    let serving = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(socket), service);
    connection.evicted.run_until_cancelled(serving).await;
}
