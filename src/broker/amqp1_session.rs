//! This file is a minimal AMQP 1.0 client, with one session on one connection. RabbitMQ serves AMQP
//! 1.0 natively from version 4.0 on.

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::{BrokerError, Endpoint, Negotiated, Node, Stream};
use crate::amqp::v1::Field::{Binary, Null, Symbol, Text, Uint};
use crate::amqp::v1::{self, DecodedValue, Field, kind};
use crate::amqp::{Close, Malformed, Reader};

const FRAME_MAX: u32 = 128 << 10;
/// Either side may send this many transfers ahead. In practice only link credit limits them.
pub(super) const WINDOW: u32 = i32::MAX as u32;

pub struct Amqp1Session {
    frames: FramedRead<Stream, LengthDelimitedCodec>,
    /// The broker's next transfer frame will have this number.
    pub(super) next_incoming: u32,
}

/// A `Performative` is the body of a frame: a list of fields, which a transfer follows with a
/// payload.
pub struct Performative(Bytes);

impl Amqp1Session {
    pub fn is_supported(negotiated: &Negotiated) -> bool {
        negotiated.broker_major_minor() >= Some((4, 0))
    }

    /// Connects and begins a session. The broker lists the connection under `name`.
    pub async fn open(endpoint: &Endpoint, vhost: &str, name: &str) -> Result<Self, BrokerError> {
        endpoint
            .on_any_node(|node| Self::start(node, vhost, name))
            .await
    }

    async fn start(node: &Node, vhost: &str, name: &str) -> Result<Self, BrokerError> {
        let stream = node.dial().await?;
        let mut codec = LengthDelimitedCodec::builder();
        let codec = codec.length_adjustment(-4);
        let mut session = Self {
            frames: codec.max_frame_length(FRAME_MAX as usize).new_read(stream),
            next_incoming: 0,
        };
        session.exchange_headers(v1::SASL_HEADER).await?;
        session.expect(kind::SASL_MECHANISMS).await?;
        let (mechanism, response) = node.sasl_response(&node.login.current());
        let init = [Symbol(mechanism), Binary(&response)];
        session.send(kind::SASL_INIT, &init, b"").await?;
        if session.expect(kind::SASL_OUTCOME).await?.field(0).number() != 0 {
            return Err(BrokerError::Lost(
                "it refuses the login over AMQP 1.0".into(),
            ));
        }
        session.exchange_headers(v1::PROTOCOL_HEADER).await?;
        let (name, host) = (format!("xdelay {name}"), format!("vhost:{vhost}"));
        let open = [Text(&name), Text(&host), Uint(FRAME_MAX)];
        session.send(kind::OPEN, &open, b"").await?;
        session.expect(kind::OPEN).await?;
        let begin = [Null, Uint(0), Uint(WINDOW), Uint(WINDOW)];
        session.send(kind::BEGIN, &begin, b"").await?;
        session.next_incoming = session.expect(kind::BEGIN).await?.field(1).number();
        Ok(session)
    }

    async fn exchange_headers(&mut self, header: &[u8; 8]) -> Result<(), BrokerError> {
        self.write(header).await?;
        let mut answer = [0; 8];
        self.frames.get_mut().read_exact(&mut answer).await?;
        match answer == *header {
            true => Ok(()),
            false => Err(BrokerError::Lost("it does not speak AMQP 1.0".into())),
        }
    }

    pub async fn send(
        &mut self,
        kind: u8,
        fields: &[Field<'_>],
        payload: &[u8],
    ) -> Result<(), BrokerError> {
        let mut out = Vec::new();
        v1::put_frame(&mut out, kind, fields, payload);
        self.write(&out).await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), BrokerError> {
        let stream = self.frames.get_mut();
        stream.write_all(bytes).await?;
        Ok(stream.flush().await?)
    }

    /// Returns the next frame. An error that ends the AMQP 1.0 link or the session becomes
    /// [`BrokerError::ChannelClosed`].
    pub async fn next(&mut self) -> Result<Performative, BrokerError> {
        loop {
            let frame = self.frames.next().await;
            let frame = frame.ok_or_else(|| BrokerError::Lost("the broker hung up".into()))??;
            // The data offset counts words of four bytes, and the codec has taken the first word.
            let start = usize::from(Reader(&frame).u8()?.saturating_sub(1)) * 4;
            if start >= frame.len() {
                continue;
            }
            let next = Performative(frame.freeze().slice(start..));
            match DecodedValue::read(&mut Reader(&next.0))?.kind {
                kind::TRANSFER => self.next_incoming = self.next_incoming.wrapping_add(1),
                kind::DETACH if !next.field(2).is_null() => {
                    return Err(BrokerError::ChannelClosed(refusal(next.field(2))));
                }
                kind::END => return Err(BrokerError::ChannelClosed(refusal(next.field(0)))),
                kind::CLOSE => return Err(BrokerError::ConnectionClosed(refusal(next.field(0)))),
                _ => {}
            }
            return Ok(next);
        }
    }

    /// Skips frames until a frame of this kind arrives, and returns that frame.
    pub async fn expect(&mut self, kind: u8) -> Result<Performative, BrokerError> {
        loop {
            let next = self.next().await?;
            if next.kind() == kind {
                return Ok(next);
            }
        }
    }

    /// Ends the connection, and waits for the broker's answer.
    pub async fn close(mut self) {
        if self.send(kind::CLOSE, &[], b"").await.is_ok() {
            let _ = self.expect(kind::CLOSE).await;
        }
    }
}

impl Performative {
    pub fn kind(&self) -> u8 {
        self.parts().map_or(0, |(list, _)| list.kind)
    }

    pub fn field(&self, index: usize) -> DecodedValue<'_> {
        self.parts()
            .map_or(DecodedValue::NULL, |it| it.0.field(index))
    }

    pub fn payload(&self) -> &[u8] {
        self.parts().map_or(&[], |(_, payload)| payload)
    }

    fn parts(&self) -> Result<(DecodedValue<'_>, &[u8]), Malformed> {
        let mut reader = Reader(&self.0);
        Ok((DecodedValue::read(&mut reader)?, reader.0))
    }
}

/// Converts an AMQP 1.0 error to the nearest reply code of AMQP 0-9-1. The description of an
/// internal error is left out, because it can quote a message.
fn refusal(error: DecodedValue<'_>) -> Close {
    let [condition, description] = [0, 1].map(|it| String::from_utf8_lossy(error.field(it).data));
    let (code, text) = match &*condition {
        "amqp:internal-error" => (541, "INTERNAL_ERROR".into()),
        "amqp:unauthorized-access" => (403, description.into()),
        "amqp:not-found" => (404, description.into()),
        _ => (406, format!("{condition} {description}")),
    };
    Close { code, text }
}
