//! This file has the handle to one of the sidecar's own AMQP 0-9-1 connections.
//!
//! The sidecar has its own client, and no typed client library, for two reasons. Messages have to
//! pass as bytes, and returns and confirms have to be reported in the order in which they arrived.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio_util::sync::DropGuard;

use super::connection_io::{ConnectionIo, ConnectionStatus, closed};
use super::handshake::{Negotiated, handshake};
use super::token_renewal::TokenRenewal;
use super::{BrokerError, Endpoint, Node};

/// The connection closes when its last `Connection` and its last [`super::Channel`] are dropped.
#[derive(Clone)]
pub struct Connection {
    pub negotiated: Arc<Negotiated>,
    pub(super) io: Arc<ConnectionIo>,
    _closer: Arc<DropGuard>,
}

impl Connection {
    /// Connects to any node of `endpoint`. The broker lists the connection under `name`.
    pub async fn open<'a>(
        endpoint: &'a Endpoint,
        vhost: &str,
        name: &str,
    ) -> Result<Self, BrokerError> {
        let connect = |node: &'a Node| async move {
            let login = node.login.current();
            let (frames, negotiated) = handshake(node, &login, vhost, name).await?;
            let (node, vhost) = (node.clone(), vhost.into());
            Ok((frames, negotiated, TokenRenewal { node, vhost, login }))
        };
        let (frames, negotiated, renewal) = endpoint.on_any_node(connect).await?;
        let negotiated = Arc::new(negotiated);
        let io = ConnectionIo::spawn(frames, negotiated.clone(), renewal);
        Ok(Self {
            negotiated,
            _closer: io.closing.clone().drop_guard().into(),
            io,
        })
    }

    pub fn close_reason(&self) -> Option<BrokerError> {
        match &*self.io.state.borrow() {
            ConnectionStatus::Closed(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// Returns true if a broker alarm blocks this connection's publishes.
    pub fn is_blocked(&self) -> bool {
        *self.io.state.borrow() == ConnectionStatus::Blocked
    }

    /// Waits until [`Self::is_blocked`] equals `blocked`, or fails when the connection ends.
    pub async fn await_blocked(&self, blocked: bool) -> Result<(), BrokerError> {
        let mut state = self.io.state.subscribe();
        let other = if blocked {
            ConnectionStatus::Open
        } else {
            ConnectionStatus::Blocked
        };
        let _ = state.wait_for(|state| *state != other).await;
        self.close_reason().map_or(Ok(()), Err)
    }

    /// Returns true if everything that was sent has left the sidecar's queue for the socket.
    pub fn is_written(&self) -> bool {
        self.io.unwritten.load(Ordering::Relaxed) == 0
    }

    /// Starts to close the connection, without waiting for the broker.
    pub fn begin_close(&self) {
        self.io.closing.cancel();
    }

    /// Closes the connection once the broker has read what was sent.
    pub async fn close(&self) {
        self.begin_close();
        self.closed().await;
    }

    /// Waits for the connection to end, and returns the reason.
    pub async fn closed(&self) -> BrokerError {
        let mut state = self.io.state.subscribe();
        let _ = state
            .wait_for(|it| matches!(it, ConnectionStatus::Closed(_)))
            .await;
        self.close_reason().unwrap_or_else(closed)
    }
}
