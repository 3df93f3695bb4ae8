//! A new client, up to the point where it has a broker to talk to, or has been told why not.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::BufMut;
use futures_util::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout_at;
use tokio_util::codec::FramedRead;
use tokio_util::either::Either;

use super::driver::Driver;
use super::metered_stream::MeteredStream;
use super::shared_state::{Gateway, PreLogin};
use super::upstream::Upstream;
use crate::amqp::{Close, FrameCodec, Malformed, PROTOCOL_HEADER};
use crate::broker::Stream;
use crate::gateway::methods::{self, ReplyCode};
use crate::gateway::session::FIRST_FRAME_MAX;

/// What older clients send for the same protocol. RabbitMQ takes it too.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

/// Serves one client. The `permit` is one of the gateway's connection permits, or else allows only
/// a rejection.
pub async fn serve(
    gateway: Arc<Gateway>,
    socket: TcpStream,
    peer: SocketAddr,
    mut permit: OwnedSemaphorePermit,
) {
    let anonymous = gateway.begin_pre_login();
    let evicted = anonymous.evicted.clone();
    // A task keeps the size of its largest stage for as long as it lasts, unless that is boxed.
    let admitting = Box::pin(async {
        let client = read_protocol_header(&gateway, socket, &anonymous).await?;
        let permits = &gateway.connection_permits;
        // At the limit, a new client replaces one that has hung up and only waits for the store.
        if !Arc::ptr_eq(permit.semaphore(), permits)
            && gateway.abandoned_budget.evict_one()
            && let Ok(freed) = permits.clone().acquire_owned().await
        {
            permit = freed;
        }
        let is_admitted = Arc::ptr_eq(permit.semaphore(), permits);
        connect_or_reject(&gateway, client, peer, is_admitted, &anonymous).await
    });
    let admitting = timeout_at(anonymous.deadline, admitting);
    let admitting = evicted.run_until_cancelled(admitting);
    let admitted = gateway.context.stop.run_until_cancelled(admitting).await;
    match admitted.flatten() {
        Some(Ok(Ok(Some((client, upstream))))) => {
            let connections = &gateway.context.metrics.gateway_connections;
            connections.inc();
            let relay = Box::new(Driver::new(&gateway, peer, client, upstream, anonymous));
            relay.run().await;
            connections.dec();
        }
        // A load balancer's check connects and leaves.
        Some(Ok(Err(error))) if error.kind() != io::ErrorKind::InvalidData => {}
        Some(Ok(Err(error))) => tracing::info!(%peer, "the gateway hung up on a client: {error}"),
        Some(Err(_)) => tracing::info!(%peer, "a handshake at the gateway took too long"),
        Some(Ok(Ok(None))) | None => {}
    }
    if evicted.is_cancelled() {
        tracing::warn!(%peer, "the gateway hung up on a client that had not logged in: too many such clients take too much memory");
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
            let accepting = tls
                .current()
                .accept(MeteredStream::new(socket, &anonymous.share));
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
    is_admitted: bool,
    anonymous: &PreLogin,
) -> io::Result<Option<(Stream, Upstream)>> {
    let close = if is_admitted {
        match gateway.connector.connect(peer, &[]).await {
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
    reject(MeteredStream::new(client, &anonymous.share), &close).await?;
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
