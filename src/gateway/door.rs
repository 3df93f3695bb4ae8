//! A new client, up to the point where it has a broker to talk to, or has been told why not.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::BufMut;
use futures_util::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};
use tokio_util::codec::FramedRead;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::Gateway;
use super::metered::Metered;
use super::methods::{self, Code};
use super::nodes::Upstream;
use super::relay::Relay;
use super::session::FIRST_FRAME_MAX;
use crate::amqp::{Close, FrameCodec, Malformed, PROTOCOL_HEADER};
use crate::broker::Stream;
use crate::eviction::Share;

/// What older clients send for the same protocol. RabbitMQ takes it too.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

/// What a connection takes before it has sent anything, and how much more with TLS.
pub const CONNECTION_BYTES: usize = 8 << 10;
const TLS_BYTES: usize = 8 << 10;

/// A client's standing until it has logged in.
pub struct Anonymous {
    pub share: Arc<Share>,
    pub evicted: CancellationToken,
    pub deadline: Instant,
}

/// The `permit` is for one of the gateway's seats, or else only for being turned away.
pub async fn serve(
    gateway: Arc<Gateway>,
    socket: TcpStream,
    peer: SocketAddr,
    permit: OwnedSemaphorePermit,
) {
    let evicted = CancellationToken::new();
    let bytes = CONNECTION_BYTES + gateway.options.tls.as_ref().map_or(0, |_| TLS_BYTES);
    let anonymous = Anonymous {
        share: gateway.anonymous.share(bytes, evicted.clone()).into(),
        evicted: evicted.clone(),
        deadline: Instant::now() + gateway.options.handshake_timeout,
    };
    converse(&gateway, socket, peer, permit, anonymous).await;
    if evicted.is_cancelled() {
        tracing::warn!(%peer, "the gateway hung up on a client that had not logged in: too many such clients take too much memory");
    }
}

async fn converse(
    gateway: &Arc<Gateway>,
    socket: TcpStream,
    peer: SocketAddr,
    mut permit: OwnedSemaphorePermit,
    anonymous: Anonymous,
) {
    // A task keeps the size of its largest stage for as long as it lasts, unless that is boxed.
    let admitting = Box::pin(async {
        let client = greet(gateway, socket, &anonymous).await?;
        let is_seat = |it: &OwnedSemaphorePermit| Arc::ptr_eq(it.semaphore(), &gateway.seats);
        if !is_seat(&permit)
            && gateway.abandoned.evict_one()
            && let Ok(seat) = gateway.seats.clone().acquire_owned().await
        {
            permit = seat;
        }
        let has_seat = is_seat(&permit);
        admit(gateway, client, peer, has_seat, &anonymous).await
    });
    let admitting = timeout_at(anonymous.deadline, admitting);
    let admitting = anonymous.evicted.run_until_cancelled(admitting);
    let admitted = gateway.context.stop.run_until_cancelled(admitting).await;
    match admitted.flatten() {
        Some(Ok(Ok(Some((client, upstream))))) => {
            let connections = &gateway.context.metrics.gateway_connections;
            connections.inc();
            let relay = Box::new(Relay::new(gateway, peer, client, upstream, anonymous));
            relay.run().await;
            connections.dec();
        }
        // A load balancer's check connects and leaves.
        Some(Ok(Err(error))) if error.kind() != io::ErrorKind::InvalidData => {}
        Some(Ok(Err(error))) => tracing::info!(%peer, "the gateway hung up on a client: {error}"),
        Some(Err(_)) => tracing::info!(%peer, "a handshake at the gateway took too long"),
        Some(Ok(Ok(None))) | None => {}
    }
}

/// Sets up TLS, and reads the protocol header.
async fn greet(gateway: &Gateway, socket: TcpStream, anonymous: &Anonymous) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let mut client: Stream = match &gateway.options.tls {
        Some(tls) => {
            let accepting = tls.current().accept(anonymous.meter(socket));
            Either::Right(Box::new(accepting.await?))
        }
        None => Either::Left(socket),
    };
    let mut header = [0; 8];
    client.read_exact(&mut header).await?;
    if ![PROTOCOL_HEADER, OLD_PROTOCOL_HEADER].contains(&&header) {
        client.write_all(PROTOCOL_HEADER).await?;
        client.shutdown().await?;
        let error = Malformed("it does not speak AMQP 0-9-1, or it expects TLS");
        return Err(io::Error::new(io::ErrorKind::InvalidData, error));
    }
    Ok(client)
}

async fn admit(
    gateway: &Gateway,
    client: Stream,
    peer: SocketAddr,
    has_seat: bool,
    anonymous: &Anonymous,
) -> io::Result<Option<(Stream, Upstream)>> {
    let close = if has_seat {
        match gateway.connect(peer, &[]).await {
            Ok(upstream) => return Ok(Some((client, upstream))),
            Err(faults) => {
                // The client has not logged in, and does not get to hear of the broker's address.
                tracing::warn!(
                    "the gateway has no broker: cannot reach {faults}: start it, or check --amqp-url"
                );
                Code::Forced.because("the gateway cannot reach the broker")
            }
        }
    } else {
        Code::NotAllowed.because(format_args!(
            "the gateway has its limit of {} connections: see --gateway-max-connections",
            gateway.options.max_connections
        ))
    };
    gateway.report(peer, &close);
    turn_away(anonymous.meter(client), &close).await?;
    Ok(None)
}

/// Clients report a close only once they have tried to log in.
async fn turn_away(mut client: Metered<Stream>, close: &Close) -> io::Result<()> {
    let mut out = Vec::new();
    methods::put(&mut out, 0, methods::START, |out| {
        out.put_slice(&[0, 9]);
        let properties = b"\x07productS\0\0\0\x06xdelay\x0ccapabilitiesF\0\0\0\0";
        for field in [&properties[..], b"PLAIN AMQPLAIN", b"en_US"] {
            methods::put_long(out, field);
        }
    });
    let frame_max = FIRST_FRAME_MAX;
    let mut frames = FramedRead::new(&mut client, FrameCodec { frame_max });
    for _ in 0..2 {
        frames.get_mut().write_all(&out).await?;
        frames.get_mut().flush().await?;
        frames.next().await.transpose()?;
        out.clear();
        methods::put_close(&mut out, 0, close, (0, 0));
    }
    client.shutdown().await
}

impl Anonymous {
    fn meter<S>(&self, stream: S) -> Metered<S> {
        let share = Arc::downgrade(&self.share);
        Metered { stream, share }
    }
}

impl Gateway {
    /// Logs and counts an error that the gateway gave. A publisher may never look at it.
    pub(super) fn report(&self, peer: SocketAddr, close: &Close) {
        let refusals = &self.context.metrics.gateway_refusals;
        refusals.with_label_values(&[close.code.to_string()]).inc();
        tracing::warn!(%peer, error = close.to_string(), "the gateway refused a client");
    }
}
