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
use super::driver::Driver;
use super::metered_stream::MeteredStream;
use super::methods::{self, ReplyCode};
use super::session::FIRST_FRAME_MAX;
use super::upstream::Upstream;
use crate::amqp::{Close, FrameCodec, Malformed, PROTOCOL_HEADER};
use crate::broker::Stream;
use crate::eviction::BudgetShare;

/// What older clients send for the same protocol. RabbitMQ takes it too.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

/// What a connection takes before it has sent anything, and how much more with TLS.
pub const CONNECTION_BYTES: usize = 8 << 10;
const TLS_BYTES: usize = 8 << 10;

/// A client's standing until it has logged in.
pub struct PreLogin {
    pub share: Arc<BudgetShare>,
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
    let anonymous = PreLogin {
        share: gateway
            .pre_login_budget
            .share(bytes, evicted.clone())
            .into(),
        evicted: evicted.clone(),
        deadline: Instant::now() + gateway.options.handshake_timeout,
    };
    set_up_and_drive(&gateway, socket, peer, permit, anonymous).await;
    if evicted.is_cancelled() {
        tracing::warn!(%peer, "the gateway hung up on a client that had not logged in: too many such clients take too much memory");
    }
}

async fn set_up_and_drive(
    gateway: &Arc<Gateway>,
    socket: TcpStream,
    peer: SocketAddr,
    mut permit: OwnedSemaphorePermit,
    anonymous: PreLogin,
) {
    // A task keeps the size of its largest stage for as long as it lasts, unless that is boxed.
    let admitting = Box::pin(async {
        let client = read_protocol_header(gateway, socket, &anonymous).await?;
        let is_seat =
            |it: &OwnedSemaphorePermit| Arc::ptr_eq(it.semaphore(), &gateway.connection_permits);
        if !is_seat(&permit)
            && gateway.abandoned_budget.evict_one()
            && let Ok(seat) = gateway.connection_permits.clone().acquire_owned().await
        {
            permit = seat;
        }
        let has_seat = is_seat(&permit);
        connect_or_reject(gateway, client, peer, has_seat, &anonymous).await
    });
    let admitting = timeout_at(anonymous.deadline, admitting);
    let admitting = anonymous.evicted.run_until_cancelled(admitting);
    let admitted = gateway.context.stop.run_until_cancelled(admitting).await;
    match admitted.flatten() {
        Some(Ok(Ok(Some((client, upstream))))) => {
            let connections = &gateway.context.metrics.gateway_connections;
            connections.inc();
            let relay = Box::new(Driver::new(gateway, peer, client, upstream, anonymous));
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
async fn read_protocol_header(
    gateway: &Gateway,
    socket: TcpStream,
    anonymous: &PreLogin,
) -> io::Result<Stream> {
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

async fn connect_or_reject(
    gateway: &Gateway,
    client: Stream,
    peer: SocketAddr,
    has_seat: bool,
    anonymous: &PreLogin,
) -> io::Result<Option<(Stream, Upstream)>> {
    let close = if has_seat {
        match gateway.connect(peer, &[]).await {
            Ok(upstream) => return Ok(Some((client, upstream))),
            Err(faults) => {
                // The client has not logged in, and does not get to hear of the broker's address.
                tracing::warn!(
                    "the gateway has no broker: cannot reach {faults}: start it, or check --amqp-url"
                );
                ReplyCode::ConnectionForced.because("the gateway cannot reach the broker")
            }
        }
    } else {
        ReplyCode::NotAllowed.because(format_args!(
            "the gateway has its limit of {} connections: see --gateway-max-connections",
            gateway.options.max_connections
        ))
    };
    gateway.report_refusal(peer, &close);
    reject(anonymous.meter(client), &close).await?;
    Ok(None)
}

/// Clients report a close only once they have tried to log in.
async fn reject(mut client: MeteredStream<Stream>, close: &Close) -> io::Result<()> {
    let mut out = Vec::new();
    methods::put(&mut out, 0, methods::CONNECTION_START, |out| {
        out.put_slice(&[0, 9]);
        let properties = b"\x07productS\0\0\0\x06xdelay\x0ccapabilitiesF\0\0\0\0";
        for field in [&properties[..], b"PLAIN AMQPLAIN", b"en_US"] {
            methods::put_long_string(out, field);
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

impl PreLogin {
    fn meter<S>(&self, stream: S) -> MeteredStream<S> {
        let share = Arc::downgrade(&self.share);
        MeteredStream { stream, share }
    }
}

impl Gateway {
    /// Logs and counts an error that the gateway gave. A publisher may never look at it.
    pub(super) fn report_refusal(&self, peer: SocketAddr, close: &Close) {
        let refusals = &self.context.metrics.gateway_refusals;
        refusals.with_label_values(&[close.code.to_string()]).inc();
        tracing::warn!(%peer, error = close.to_string(), "the gateway refused a client");
    }
}
