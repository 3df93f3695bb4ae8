//! A new client, up to the point where it has a broker to talk to, or has been told why not.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::BufMut;
use futures_util::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_util::codec::FramedRead;
use tokio_util::either::Either;

use super::Gateway;
use super::methods::{self, Code};
use super::nodes::Upstream;
use super::relay::Relay;
use super::session::FIRST_FRAME_MAX;
use crate::amqp::{Close, FrameCodec, Malformed, PROTOCOL_HEADER};
use crate::broker::Stream;

/// What older clients send for the same protocol. RabbitMQ takes it too.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

pub async fn serve(gateway: Arc<Gateway>, socket: TcpStream, peer: SocketAddr, has_seat: bool) {
    let deadline = Instant::now() + gateway.options.handshake_timeout;
    let admitting = timeout_at(deadline, admit(&gateway, socket, peer, has_seat));
    match gateway.context.stop.run_until_cancelled(admitting).await {
        Some(Ok(Ok(Some((client, upstream))))) => {
            let connections = &gateway.context.metrics.gateway_connections;
            connections.inc();
            (Relay::new(&gateway, peer, client, upstream, deadline).run()).await;
            connections.dec();
        }
        // A load balancer's check connects and leaves.
        Some(Ok(Err(error))) if error.kind() != io::ErrorKind::InvalidData => {}
        Some(Ok(Err(error))) => tracing::info!(%peer, "the gateway hung up on a client: {error}"),
        Some(Err(_)) => tracing::info!(%peer, "a handshake at the gateway took too long"),
        Some(Ok(Ok(None))) | None => {}
    }
}

async fn admit(
    gateway: &Gateway,
    socket: TcpStream,
    peer: SocketAddr,
    has_seat: bool,
) -> io::Result<Option<(Stream, Upstream)>> {
    socket.set_nodelay(true)?;
    let mut client: Stream = match &gateway.options.tls {
        Some(tls) => Either::Right(Box::new(tls.current().accept(socket).await?)),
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
    turn_away(client, &close).await.map(|()| None)
}

/// Clients report a close only once they have tried to log in.
async fn turn_away(mut client: Stream, close: &Close) -> io::Result<()> {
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

impl Gateway {
    /// Logs and counts an error that the gateway gave. A publisher may never look at it.
    pub(super) fn report(&self, peer: SocketAddr, close: &Close) {
        let refusals = &self.context.metrics.gateway_refusals;
        refusals.with_label_values(&[close.code.to_string()]).inc();
        tracing::warn!(%peer, error = close.to_string(), "the gateway refused a client");
    }
}
