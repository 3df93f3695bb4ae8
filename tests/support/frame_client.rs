//! This file has a client that works on raw frames, for messages that lapin can neither send nor
//! read.

use amq_protocol::protocol::{AMQPClass, basic, channel, connection};
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_util::codec::FramedRead;
use xdelay::amqp::{
    Content, ContentAssembler, Frame, FrameCodec, FrameKind, Method, PROTOCOL_HEADER, Properties,
    Publish, put_content,
};

use super::methods;
use super::vhost::Vhost;
use super::wait::within;

const FRAME_MAX: usize = 131_072;
const CHANNEL: u16 = 1;

/// A `FrameClient` logs in as `guest`, and has one channel and no heartbeats.
pub struct FrameClient(FramedRead<TcpStream, FrameCodec>);

impl FrameClient {
    pub async fn connect(vhost: &Vhost) -> Self {
        use connection::AMQPMethod::{Open, StartOk, TuneOk};

        let mut stream = TcpStream::connect(("127.0.0.1", vhost.port)).await.unwrap();
        stream.write_all(PROTOCOL_HEADER).await.unwrap();
        let frame_max = FRAME_MAX;
        let mut wire = Self(FramedRead::new(stream, FrameCodec { frame_max }));
        wire.frame().await;
        let login = StartOk(connection::StartOk {
            client_properties: Default::default(),
            mechanism: "PLAIN".into(),
            response: "\0guest\0guest".into(),
            locale: "en_US".into(),
        });
        wire.call(0, AMQPClass::Connection(login)).await;
        let tune = TuneOk(connection::TuneOk {
            channel_max: CHANNEL,
            frame_max: FRAME_MAX as u32,
            heartbeat: 0,
        });
        wire.write(0, AMQPClass::Connection(tune)).await;
        let virtual_host = vhost.name.as_str().into();
        let open = Open(connection::Open { virtual_host });
        wire.call(0, AMQPClass::Connection(open)).await;
        let open = channel::AMQPMethod::Open(channel::Open {});
        wire.call(CHANNEL, AMQPClass::Channel(open)).await;
        wire
    }

    /// Publishes without waiting for a confirm.
    pub async fn publish(
        &mut self,
        exchange: &str,
        routing_key: &str,
        properties: &Properties<'_>,
        body: &[u8],
    ) {
        let mut out = Vec::new();
        let publish = Publish::to(exchange.as_bytes(), routing_key.as_bytes());
        publish.put(&mut out, CHANNEL);
        put_content(&mut out, CHANNEL, &properties.encode(), body, FRAME_MAX);
        self.0.get_mut().write_all(&out).await.unwrap();
    }

    /// Consumes a queue that exists, with no acks.
    pub async fn consume(&mut self, queue: &str) {
        let consume = basic::AMQPMethod::Consume(basic::Consume {
            queue: queue.into(),
            no_ack: true,
            ..Default::default()
        });
        self.call(CHANNEL, AMQPClass::Basic(consume)).await;
    }

    /// Waits for the next delivery.
    pub async fn next(&mut self) -> Content {
        let mut assembly = ContentAssembler::default();
        loop {
            let frame = self.frame().await;
            if frame.kind != FrameKind::Method
                && let Some(content) = assembly.push(&frame).unwrap()
            {
                return content;
            }
        }
    }

    async fn call(&mut self, channel: u16, method: AMQPClass) {
        self.write(channel, method).await;
        self.frame().await;
    }

    async fn write(&mut self, channel: u16, method: AMQPClass) {
        let mut out = Vec::new();
        methods::put(&mut out, channel, method);
        self.0.get_mut().write_all(&out).await.unwrap();
    }

    async fn frame(&mut self) -> Frame {
        let frame = within("a frame", self.0.next()).await;
        let frame = frame.expect("the connection has ended").unwrap();
        if frame.kind == FrameKind::Method
            && let Ok(Method::ChannelClose(close) | Method::ConnectionClose(close)) =
                Method::parse(frame.payload())
        {
            panic!("closed with {close}");
        }
        frame
    }
}
