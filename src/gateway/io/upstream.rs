//! Chooses a node of the broker for each client, and connects to it.
//!
//! Clients get the nodes in turn. A full node either refuses a client after its login, or leaves
//! the socket unanswered: `connection_max` does the first on later versions and the second on
//! RabbitMQ 3.10, and `ranch_connection_max` does the second. In both cases the client gets another
//! node.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::amqp::{FrameCodec, FrameKind, Method, PROTOCOL_HEADER};
use crate::broker::{BrokerError, Endpoint, Stream, try_node};
use crate::gateway::session::{FIRST_FRAME_MAX, Login, LoginPolicy};

/// When a node has not answered for this long, the next node is tried in parallel.
const HEAD_START: Duration = Duration::from_millis(500);
/// A node that has failed a client is tried after the other nodes for this long.
const FAILURE_TTL: Duration = Duration::from_secs(5);

/// The connector opens every client's connection to the broker.
pub struct Connector {
    endpoint: Arc<Endpoint>,
    rotation: NodeRotation,
    local_users: Vec<String>,
}

/// An upstream is one client's connection to a node of the broker, with its handshake begun.
pub struct Upstream {
    /// This is the node's index among the broker's URLs.
    pub node: usize,
    pub stream: Stream,
    /// These bytes are the node's latest reply in the handshake, and anything that it sent after
    /// that.
    pub unread: BytesMut,
    pub login_policy: LoginPolicy,
}

/// A rotation keeps the nodes in the order in which the next client tries them.
struct NodeRotation(Mutex<Vec<Node>>);

struct Node {
    index: usize,
    failed_at: Option<Instant>,
}

impl NodeRotation {
    fn new(nodes: usize) -> Self {
        let failed_at = None;
        let nodes = (0..nodes).map(|index| Node { index, failed_at });
        Self(Mutex::new(nodes.collect()))
    }

    /// Returns all nodes but the `excluded`, in the order to try them, and moves the first node to
    /// the back of the rotation.
    fn next(&self, excluded: &[usize]) -> Vec<usize> {
        let mut nodes = self.0.lock();
        let has_failed = |node: &Node| node.failed_at.is_some_and(|at| at.elapsed() < FAILURE_TTL);
        nodes.sort_by_cached_key(|it| (excluded.contains(&it.index), has_failed(it)));
        let order = nodes.iter().map(|it| it.index);
        let order = order.filter(|it| !excluded.contains(it)).collect();
        nodes.rotate_left(1);
        order
    }

    fn on_failure(&self, index: usize) {
        if let Some(node) = self.0.lock().iter_mut().find(|it| it.index == index) {
            node.failed_at = Some(Instant::now());
        }
    }
}

impl Connector {
    pub fn new(endpoint: Arc<Endpoint>, local_users: Vec<String>) -> Self {
        Self {
            rotation: NodeRotation::new(endpoint.nodes().len()),
            endpoint,
            local_users,
        }
    }

    /// Connects to the first node that answers. The error lists how each node failed.
    pub async fn connect(&self, peer: SocketAddr, excluded: &[usize]) -> Result<Upstream, String> {
        let mut nodes = self.rotation.next(excluded).into_iter();
        let (mut attempts, mut errors) = (FuturesUnordered::new(), Vec::new());
        loop {
            let latest = nodes.next();
            attempts
                .extend(latest.map(|node| self.connect_to(node, peer).map(move |it| (node, it))));
            match timeout(HEAD_START, attempts.next()).await {
                Ok(Some((_, Ok(upstream)))) => return Ok(upstream),
                Ok(Some((node, Err(error)))) => {
                    self.rotation.on_failure(node);
                    errors.push(error.to_string());
                }
                Ok(None) => return Err(errors.join(", ")),
                Err(_) => latest
                    .into_iter()
                    .for_each(|it| self.rotation.on_failure(it)),
            }
        }
    }

    /// Repeats a login that the `refusing` node turned down on the other nodes, until one of them
    /// gives a reply that the client should get.
    pub async fn log_in_elsewhere(
        &self,
        peer: SocketAddr,
        refusing: usize,
        login: Login,
    ) -> Option<Upstream> {
        self.rotation.on_failure(refusing);
        let mut tried = vec![refusing];
        loop {
            let mut upstream = self.connect(peer, &tried).await.ok()?;
            tried.push(upstream.node);
            // This node may be on the gateway's host although the first node was not, and then the
            // login may be forbidden here.
            if upstream
                .login_policy
                .check(&login.mechanism, &login.response)
                .is_err()
            {
                continue;
            }
            let node = &self.endpoint.nodes()[upstream.node];
            match try_node(node, upstream.replay_login(&login)).await {
                Err(BrokerError::Lost(_)) => self.rotation.on_failure(upstream.node),
                _ => return Some(upstream),
            }
        }
    }

    async fn connect_to(&self, index: usize, peer: SocketAddr) -> Result<Upstream, BrokerError> {
        let node = &self.endpoint.nodes()[index];
        let attempt = async {
            let stream = node.dial().await?;
            // A broker on this host would take a remote client for a local one, so the gateway has
            // to refuse the local users itself.
            let would_seem_local = !is_loopback(peer.ip())
                && lookup_host((&*node.authority.host, 0))
                    .await?
                    .any(|it| is_loopback(it.ip()));
            let local_users = would_seem_local.then(|| self.local_users.clone());
            let local_users = local_users.filter(|users| !users.is_empty());
            let mut upstream = Upstream {
                node: index,
                stream,
                unread: BytesMut::new(),
                login_policy: LoginPolicy { local_users },
            };
            // A load balancer accepts the connection even when it has no node for it, so only a
            // reply shows that the node is up.
            upstream.call(PROTOCOL_HEADER).await?;
            Ok(upstream)
        };
        try_node(node, attempt).await
    }
}

impl Upstream {
    async fn replay_login(&mut self, login: &Login) -> Result<(), BrokerError> {
        for request in &login.requests {
            self.call(request).await?;
        }
        Ok(())
    }

    /// Sends one step of the handshake, and reads until the reply is in `unread`. A
    /// `connection.close` is returned as an error.
    async fn call(&mut self, request: &[u8]) -> Result<(), BrokerError> {
        self.stream.write_all(request).await?;
        self.stream.flush().await?;
        let (mut bytes, frame_max) = (BytesMut::new(), FIRST_FRAME_MAX);
        let reply = loop {
            match (FrameCodec { frame_max }).split(&mut bytes)? {
                Some(frame) if frame.kind == FrameKind::Heartbeat => {}
                Some(frame) => break frame,
                None => {
                    bytes.reserve(1024);
                    if self.stream.read_buf(&mut bytes).await? == 0 {
                        return Err(BrokerError::Lost("it hung up".into()));
                    }
                }
            }
        };
        self.unread = BytesMut::from(&reply.wire()[..]);
        self.unread.extend_from_slice(&bytes);
        match Method::parse(reply.payload())? {
            Method::ConnectionClose(close) => Err(BrokerError::ConnectionClosed(close)),
            _ => Ok(()),
        }
    }
}

fn is_loopback(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_that_work_take_turns_and_one_that_failed_comes_last() {
        let rotation = NodeRotation::new(3);
        assert_eq!([(); 4].map(|()| rotation.next(&[])[0]), [0, 1, 2, 0]);
        rotation.on_failure(1);
        let orders = [(); 3].map(|()| rotation.next(&[]));
        assert_eq!(orders, [[2, 0, 1], [0, 2, 1], [2, 0, 1]]);
        assert_eq!(rotation.next(&[0, 2]), [1]);
    }
}
