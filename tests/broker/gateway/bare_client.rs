//! This test client sends any frame at any time, and shows each frame that comes back.

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, gen_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, connection, exchange};
use futures_util::StreamExt;
use lapin::types::FieldTable;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_util::codec::FramedRead;
use xdelay::amqp::{Acknowledgement, Publish, put_frame};
use xdelay::amqp::{
    Close, ContentAssembler, Frame, FrameCodec, FrameKind, Method, PROTOCOL_HEADER,
};

use crate::support::*;

/// The client's methods act on channel 1.
pub struct Bare {
    frames: FramedRead<TcpStream, FrameCodec>,
    frame_max: usize,
    /// Queues a method, which is sent at the next read or [`Bare::flush`].
    pub unsent: Vec<u8>,
}

pub const TUNING: connection::TuneOk = connection::TuneOk {
    channel_max: 8,
    frame_max: 8192,
    heartbeat: 0,
};

impl Bare {
    pub async fn connect(vhost: &Vhost) -> Self {
        Self::connect_as(vhost, &User::guest(), TUNING).await
    }

    pub async fn connect_as(vhost: &Vhost, user: &User, tuning: connection::TuneOk) -> Self {
        let mut bare = Self::dial(vhost.port).await;
        bare.open(vhost, user, tuning).await.unwrap();
        bare.call(methods::open_channel()).await.unwrap();
        bare
    }

    /// Does the handshake that follows [`Self::dial`].
    pub async fn open(
        &mut self,
        vhost: &Vhost,
        user: &User,
        tuning: connection::TuneOk,
    ) -> Result<AMQPClass, Close> {
        self.log_in(user);
        self.reply().await?;
        self.frame_max = tuning.frame_max as usize;
        self.send_on(
            0,
            AMQPClass::Connection(connection::AMQPMethod::TuneOk(tuning)),
        );
        let virtual_host = vhost.name.as_str().into();
        let open = connection::AMQPMethod::Open(connection::Open { virtual_host });
        self.send_on(0, AMQPClass::Connection(open));
        self.reply().await
    }

    /// Connects, and reads `connection.start`.
    pub async fn dial(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let frame_max = 1 << 20;
        let mut bare = Self {
            frames: FramedRead::new(socket, FrameCodec { frame_max }),
            frame_max,
            unsent: PROTOCOL_HEADER.into(),
        };
        bare.frame().await;
        bare
    }

    pub fn log_in(&mut self, User { name, password }: &User) {
        let capabilities = ["connection.blocked", "authentication_failure_close"];
        let capabilities = table(capabilities.map(|name| (name, true.into())));
        let login = connection::AMQPMethod::StartOk(connection::StartOk {
            client_properties: table([("capabilities", capabilities.into())]),
            mechanism: "PLAIN".into(),
            response: format!("\0{name}\0{password}").into(),
            locale: "en_US".into(),
        });
        self.send_on(0, AMQPClass::Connection(login));
    }

    pub fn send(&mut self, method: AMQPClass) {
        self.send_on(1, method);
    }

    pub fn send_on(&mut self, channel: u16, method: AMQPClass) {
        methods::put(&mut self.unsent, channel, method);
    }

    pub fn publish(&mut self, message: Message) {
        message.note_sent();
        let publish = Publish {
            exchange: message.exchange.as_bytes(),
            routing_key: message.routing_key.as_bytes(),
            mandatory: message.mandatory,
            immediate: false,
            ticket: 0,
        };
        publish.put(&mut self.unsent, 1);
        let header = AMQPContentHeader {
            class_id: 60,
            body_size: message.body.len() as u64,
            properties: message.properties,
        };
        let header = AMQPFrame::Header(1, header);
        self.unsent
            .extend(gen_frame(&header)(Vec::new().into()).unwrap().write);
        for part in message.body.chunks(self.frame_max - 8) {
            put_frame(&mut self.unsent, FrameKind::Body, 1, |out| out.extend(part));
        }
    }

    pub fn ack(&mut self, tag: u64, multiple: bool) {
        let requeue = false;
        let ack = Acknowledgement {
            tag,
            multiple,
            requeue,
        };
        ack.put_ack(&mut self.unsent, 1);
    }

    pub async fn flush(&mut self) {
        self.try_flush().await.unwrap();
    }

    pub async fn try_flush(&mut self) -> std::io::Result<()> {
        let unsent = std::mem::take(&mut self.unsent);
        self.frames.get_mut().write_all(&unsent).await
    }

    pub async fn call(&mut self, method: AMQPClass) -> Result<AMQPClass, Close> {
        self.send(method);
        self.reply().await
    }

    /// Returns the next method. If the peer closes the channel, the client opens it again.
    pub async fn reply(&mut self) -> Result<AMQPClass, Close> {
        let frame = self.frame().await;
        match Method::parse(frame.payload()).unwrap() {
            Method::ConnectionClose(close) => Err(close),
            Method::ChannelClose(close) => {
                self.send(methods::channel_closed());
                self.send(methods::open_channel());
                let opened = methods::parse(&self.frame().await);
                assert!(matches!(
                    opened,
                    AMQPClass::Channel(channel::AMQPMethod::OpenOk(_))
                ));
                Err(close)
            }
            _ => Ok(methods::parse(&frame)),
        }
    }

    /// Publishes on a channel with confirms, and gives the error that the message meets.
    pub async fn refusal_of(&mut self, message: Message) -> Close {
        self.call(methods::select_confirms()).await.unwrap();
        self.publish(message);
        self.reply().await.unwrap_err()
    }

    /// Returns the tag and the body of the next delivery.
    pub async fn delivery(&mut self) -> (u64, String) {
        let tag = match self.reply().await.unwrap() {
            AMQPClass::Basic(basic::AMQPMethod::Deliver(it)) => it.delivery_tag,
            AMQPClass::Basic(basic::AMQPMethod::GetOk(it)) => it.delivery_tag,
            other => panic!("expected a delivery, got {other:?}"),
        };
        (tag, self.body().await)
    }

    pub async fn body(&mut self) -> String {
        let mut assembly = ContentAssembler::default();
        loop {
            if let Some(content) = assembly.push(&self.frame().await).unwrap() {
                return String::from_utf8(content.body.into()).unwrap();
            }
        }
    }

    /// Returns the next frame that is not a heartbeat.
    pub async fn frame(&mut self) -> Frame {
        loop {
            let frame = self.any_frame().await.expect("the connection has ended");
            if frame.kind != FrameKind::Heartbeat {
                return frame;
            }
        }
    }

    pub async fn any_frame(&mut self) -> Option<Frame> {
        self.flush().await;
        within("a frame", self.frames.next()).await?.ok()
    }
}

/// Returns the declaration of a durable exchange, with whatever `adjust` changes.
pub fn declare(
    name: &str,
    kind: &str,
    arguments: FieldTable,
    adjust: impl FnOnce(&mut exchange::Declare),
) -> AMQPClass {
    methods::declare_fanout(name, |it| {
        (it.kind, it.arguments) = (kind.into(), arguments);
        adjust(it);
    })
}

pub fn commit() -> AMQPClass {
    AMQPClass::Tx(amq_protocol::protocol::tx::AMQPMethod::Commit(
        Default::default(),
    ))
}

pub fn consume_without_acks() -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
        queue: "q".into(),
        no_ack: true,
        ..Default::default()
    }))
}
