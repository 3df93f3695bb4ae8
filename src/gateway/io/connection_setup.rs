//! Sets up a new client's connection: TLS, the protocol header, and a connection to the broker. The
//! client is then handed to a [`Driver`], or is told why it is rejected.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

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
use crate::amqp::methods::{self, ReplyCode};
use crate::amqp::{Close, FrameCodec, Malformed, PROTOCOL_HEADER};
use crate::broker::Stream;
use crate::gateway::session::FIRST_FRAME_MAX;

/// Older clients send this header for the same protocol, and RabbitMQ accepts it too.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

/// Serves one client. The `permit` is one of the gateway's connection permits, or else allows only
/// a rejection.
pub async fn serve(
    gateway: Arc<Gateway>,
    socket: TcpStream,
    peer: SocketAddr,
    mut permit: OwnedSemaphorePermit,
) {
    let pre_login = gateway.begin_pre_login();
    let evicted = pre_login.evicted.clone();
    // The setup is boxed, because a task keeps the memory of its largest unboxed future for as long
    // as it runs.
    let setup = Box::pin(async {
        let client = read_protocol_header(&gateway, socket, &pre_login).await?;
        let permits = &gateway.connection_permits;
        // At the limit, a new client replaces one that has hung up and only waits for the store.
        if !Arc::ptr_eq(permit.semaphore(), permits)
            && gateway.abandoned_budget.evict_one()
            && let Ok(freed) = permits.clone().acquire_owned().await
        {
            permit = freed;
        }
        let is_admitted = Arc::ptr_eq(permit.semaphore(), permits);
        connect_or_reject(&gateway, client, peer, is_admitted, &pre_login).await
    });
    let setup = timeout_at(pre_login.deadline, setup);
    let setup = evicted.run_until_cancelled(setup);
    let outcome = gateway.context.stop.run_until_cancelled(setup).await;
    match outcome.flatten() {
        Some(Ok(Ok(Some((client, upstream))))) => {
            let connections = &gateway.context.metrics.gateway_connections;
            connections.inc();
            let driver = Box::new(Driver::new(&gateway, peer, client, upstream, pre_login));
            driver.run().await;
            connections.dec();
        }
        // A load balancer's health check connects and hangs up, which is not worth a log line.
        Some(Ok(Err(error))) if error.kind() != io::ErrorKind::InvalidData => {}
        Some(Ok(Err(error))) => tracing::info!(%peer, "the gateway hung up on a client: {error}"),
        Some(Err(_)) => tracing::info!(%peer, "a handshake at the gateway took too long"),
        Some(Ok(Ok(None))) | None => {}
    }
    if evicted.is_cancelled() {
        tracing::warn!(%peer, "the gateway hung up on a client that had not logged in: too many such clients take too much memory");
    }
}

/// Completes the TLS handshake if TLS is configured, and reads the client's protocol header.
async fn read_protocol_header(
    gateway: &Gateway,
    socket: TcpStream,
    pre_login: &PreLogin,
) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let mut client: Stream = match &gateway.options.tls {
        Some(tls) => {
            let accepting = tls
                .current()
                .accept(MeteredStream::new(socket, &pre_login.share));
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
    pre_login: &PreLogin,
) -> io::Result<Option<(Stream, Upstream)>> {
    let close = if is_admitted {
        match gateway.connector.connect(peer, &[]).await {
            Ok(upstream) => return Ok(Some((client, upstream))),
            Err(errors) => {
                // The client has not logged in, so the broker's address goes only to the log.
                tracing::warn!(
                    "the gateway has no broker: cannot reach {errors}: start it, or check --amqp-url"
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
    reject(MeteredStream::new(client, &pre_login.share), &close).await?;
    Ok(None)
}

/// Rejects a client with `close`. The gateway sends `connection.start` first, because client
/// libraries report a close only after they have tried to log in.
async fn reject(mut client: MeteredStream<Stream>, close: &Close) -> io::Result<()> {
    let mut out = Vec::new();
    let start = methods::ConnectionStart {
        version: [0, 9],
        server_properties: b"\x07productS\0\0\0\x06xdelay\x0ccapabilitiesF\0\0\0\0",
        mechanisms: b"PLAIN AMQPLAIN",
        locales: b"en_US",
    };
    start.put(&mut out);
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
