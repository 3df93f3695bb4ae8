//! Serves one HTTP connection, and limits how many there are, since they share the process's
//! memory and file descriptors with the store and the gateway.
//!
//! No connection is refused, because it could be a health check. Instead a new connection evicts
//! the one that has gone longest without a request, unless that one has shown the token.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use futures_util::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::connection_eviction::{BudgetShare, EvictingBudget};

/// A connection buffers at most this much, which also limits a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
const ANONYMOUS_MAX: usize = 256;
/// Beyond this number, connections that show the token can be evicted like anonymous ones.
const AUTHENTICATED_MAX: usize = 128;
/// A connection that sends no request for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// All connections of the port share these limits.
#[derive(Clone)]
pub struct ConnectionLimits {
    anonymous: Arc<EvictingBudget>,
    authenticated: Arc<Semaphore>,
}

/// Each request carries its connection as an extension.
pub struct HttpConnection {
    pub address: SocketAddr,
    limits: ConnectionLimits,
    evicted: CancellationToken,
    slot: Mutex<ConnectionSlot>,
}

enum ConnectionSlot {
    Anonymous(Option<BudgetShare>),
    Authenticated { _permit: OwnedSemaphorePermit },
}

impl Default for ConnectionLimits {
    fn default() -> Self {
        Self {
            anonymous: EvictingBudget::oldest_first(ANONYMOUS_MAX * BUFFER_BYTES),
            authenticated: Arc::new(Semaphore::new(AUTHENTICATED_MAX)),
        }
    }
}

impl HttpConnection {
    /// Counts a new anonymous connection, which may evict another.
    pub fn new(address: SocketAddr, limits: ConnectionLimits) -> Arc<Self> {
        let connection = Self {
            address,
            limits,
            evicted: CancellationToken::new(),
            slot: ConnectionSlot::Anonymous(None).into(),
        };
        connection.renew(0);
        Arc::new(connection)
    }

    pub async fn serve(self: Arc<Self>, routes: Router, socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        let routes = TowerToHyperService::new(routes);
        let service = service_fn(|mut request: Request<hyper::body::Incoming>| {
            self.renew(0);
            request.extensions_mut().insert(self.clone());
            routes.call(request).inspect_ok(|response| {
                self.renew(response.body().size_hint().lower() as usize);
            })
        });
        let serving = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        self.evicted.run_until_cancelled(serving).await;
    }

    pub fn exempt_from_eviction(&self) {
        if let slot @ ConnectionSlot::Anonymous(_) = &mut *self.slot.lock()
            && let Ok(_permit) = self.limits.authenticated.clone().try_acquire_owned()
        {
            *slot = ConnectionSlot::Authenticated { _permit };
        }
    }

    /// Makes an anonymous connection the last to be evicted, and counts the response that it holds.
    fn renew(&self, response_bytes: usize) {
        if let ConnectionSlot::Anonymous(share) = &mut *self.slot.lock() {
            *share = None;
            let bytes = BUFFER_BYTES + response_bytes;
            *share = Some(self.limits.anonymous.share(bytes, self.evicted.clone()));
        }
    }
}
