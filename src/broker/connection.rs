//! One connection, shared by its channels.
//!
//! It stands in for a typed client on every road that a user's message takes, because it passes
//! messages as bytes and reports returns and confirms in the order that they came.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio_util::sync::DropGuard;

use super::connection_io::{ConnectionIo, ConnectionStatus, closed};
use super::handshake::{Negotiated, handshake};
use super::token_renewal::TokenRenewal;
use super::{BrokerError, Endpoint, Node};

/// The connection closes when its last `Connection` and [`Channel`] are dropped.
#[derive(Clone)]
pub struct Connection {
    pub negotiated: Arc<Negotiated>,
    pub(super) shared: Arc<ConnectionIo>,
    _closer: Arc<DropGuard>,
}

impl Connection {
    /// `name` shows in the broker's list of connections.
    pub async fn open<'a>(
        endpoint: &'a Endpoint,
        vhost: &str,
        name: &str,
    ) -> Result<Self, BrokerError> {
        let connect = |node: &'a Node| async move {
            let login = node.login.current();
            let (frames, terms) = handshake(node, &login, vhost, name).await?;
            let (node, vhost) = (node.clone(), vhost.into());
            Ok((frames, terms, TokenRenewal { node, vhost, login }))
        };
        let (frames, terms, renewal) = endpoint.on_any_node(connect).await?;
        let terms = Arc::new(terms);
        let shared = ConnectionIo::spawn(frames, terms.clone(), renewal);
        Ok(Self {
            negotiated: terms,
            _closer: shared.closing.clone().drop_guard().into(),
            shared,
        })
    }

    pub fn close_reason(&self) -> Option<BrokerError> {
        match &*self.shared.state.borrow() {
            ConnectionStatus::Closed(fault) => Some(fault.clone()),
            _ => None,
        }
    }

    /// Whether a broker alarm holds this connection's publishes back.
    pub fn is_blocked(&self) -> bool {
        *self.shared.state.borrow() == ConnectionStatus::Blocked
    }

    /// Waits until the connection is blocked, or until it is not.
    pub async fn await_blocked(&self, blocked: bool) -> Result<(), BrokerError> {
        let mut state = self.shared.state.subscribe();
        let other = if blocked {
            ConnectionStatus::Open
        } else {
            ConnectionStatus::Blocked
        };
        let _ = state.wait_for(|state| *state != other).await;
        self.close_reason().map_or(Ok(()), Err)
    }

    /// Whether all that was sent has left the sidecar's memory.
    pub fn is_written(&self) -> bool {
        self.shared.unwritten.load(Ordering::Relaxed) == 0
    }

    /// Starts what [`Self::close`] waits for.
    pub fn begin_close(&self) {
        self.shared.closing.cancel();
    }

    /// Closes the connection once the broker has read what was sent.
    pub async fn close(&self) {
        self.begin_close();
        self.closed().await;
    }

    /// Waits for the connection to end, and says why it did.
    pub async fn closed(&self) -> BrokerError {
        let mut state = self.shared.state.subscribe();
        let _ = state
            .wait_for(|it| matches!(it, ConnectionStatus::Closed(_)))
            .await;
        self.close_reason().unwrap_or_else(closed)
    }
}
