//! Logging in and opening a vhost.

use amq_protocol::auth::Credentials;
use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::{self, AMQPMethod, Open, StartOk, TuneOk};
use amq_protocol::types::{AMQPValue, FieldTable};
use amq_protocol::uri::AMQPUserInfo;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::FramedRead;

use super::methods::{short, table, text};
use super::token_renewal::TokenRenewal;
use super::{BrokerError, Node, Stream};
use crate::amqp::{FrameCodec, FrameKind, Malformed, Method, PROTOCOL_HEADER, put_method};

const HEARTBEAT_SECONDS: u16 = 10;
const FRAME_MAX: u32 = 1 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;

pub type Frames<R> = FramedRead<R, FrameCodec>;

/// What was agreed with the broker.
#[derive(Clone, Debug)]
pub struct Negotiated {
    pub frame_max: usize,
    pub channel_max: u16,
    pub heartbeat_seconds: u16,
    pub user: String,
    pub vhost: String,
    pub broker_version: String,
}

impl Negotiated {
    /// The major and minor number of the broker's version.
    pub fn broker_major_minor(&self) -> Option<(u32, u32)> {
        let mut numbers = self
            .broker_version
            .split('.')
            .map(|number| number.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    }
}

/// Connects with the node's current login.
pub async fn handshake(
    node: &Node,
    vhost: &str,
    name: &str,
) -> Result<(Frames<Stream>, Negotiated, TokenRenewal), BrokerError> {
    let login = node.login.current();
    let (frames, terms) = log_in(node, &login, vhost, name).await?;
    let (node, vhost) = (node.clone(), vhost.into());
    Ok((frames, terms, TokenRenewal { node, vhost, login }))
}

/// Finds out whether the broker takes a login, on a connection that is closed at once.
pub async fn try_login(node: &Node, login: &AMQPUserInfo, vhost: &str) -> Result<(), BrokerError> {
    let mut frames = match log_in(node, login, vhost, "token check").await {
        // The broker checks its limits on connections after the login.
        Err(BrokerError::ConnectionClosed(it)) if it.code == 530 && !it.is_vhost_refused() => {
            return Ok(());
        }
        outcome => outcome?.0,
    };
    let close = AMQPMethod::Close(connection::Close {
        reply_code: 200,
        ..Default::default()
    });
    send_and_receive(&mut frames, [close]).await.map(drop)
}

async fn log_in(
    node: &Node,
    login: &AMQPUserInfo,
    vhost: &str,
    name: &str,
) -> Result<(Frames<Stream>, Negotiated), BrokerError> {
    let codec = FrameCodec {
        frame_max: FRAME_MAX as usize,
    };
    let mut frames = FramedRead::with_capacity(node.dial().await?, codec, READ_BUFFER_BYTES);
    frames.get_mut().write_all(PROTOCOL_HEADER).await?;
    let AMQPMethod::Start(start) = send_and_receive(&mut frames, []).await? else {
        return Err(UNEXPECTED_METHOD.into());
    };
    let mechanism = node.query.auth_mechanism.unwrap_or_default();
    let start_ok = AMQPMethod::StartOk(StartOk {
        client_properties: client_properties(name),
        mechanism: short(mechanism.name()),
        response: Credentials::from(login.clone()).sasl_auth_string(mechanism),
        locale: short("en_US"),
    });
    let AMQPMethod::Tune(tune) = send_and_receive(&mut frames, [start_ok]).await? else {
        return Err(UNEXPECTED_METHOD.into());
    };
    // Zero stands for no limit.
    let frame_max = [tune.frame_max, node.query.frame_max.unwrap_or(0)].into_iter();
    let frame_max = frame_max.filter(|&it| it > 0).fold(FRAME_MAX, u32::min);
    let channel_max = [tune.channel_max, node.query.channel_max.unwrap_or(0)].into_iter();
    let channel_max = channel_max.filter(|&it| it > 0).fold(u16::MAX, u16::min);
    let heartbeat = node.query.heartbeat.unwrap_or(HEARTBEAT_SECONDS);
    let tune_ok = AMQPMethod::TuneOk(TuneOk {
        channel_max,
        frame_max,
        heartbeat,
    });
    let open = AMQPMethod::Open(Open {
        virtual_host: short(vhost),
    });
    send_and_receive(&mut frames, [tune_ok, open]).await?;
    let version = start.server_properties.inner().get("version");
    let version = version.and_then(AMQPValue::as_long_string);
    let terms = Negotiated {
        frame_max: frame_max as usize,
        channel_max,
        heartbeat_seconds: heartbeat,
        user: login.username.clone(),
        vhost: vhost.into(),
        broker_version: version.map(ToString::to_string).unwrap_or_default(),
    };
    Ok((frames, terms))
}

const UNEXPECTED_METHOD: Malformed = Malformed("a method out of turn in the handshake");

/// Sends some methods, and reads the next one.
async fn send_and_receive<const N: usize>(
    frames: &mut Frames<Stream>,
    methods: [AMQPMethod; N],
) -> Result<AMQPMethod, BrokerError> {
    let mut out = Vec::new();
    for method in methods {
        put_method(&mut out, 0, AMQPClass::Connection(method))?;
    }
    frames.get_mut().write_all(&out).await?;
    frames.get_mut().flush().await?;
    loop {
        let ended = || {
            BrokerError::Lost(
                "it hung up in the handshake; is the scheme right for this port?".into(),
            )
        };
        let frame = frames.next().await.ok_or_else(ended)??;
        if frame.kind == FrameKind::Heartbeat {
            continue;
        }
        return match (Method::parse(frame.payload())?, frame.class()) {
            (Method::ConnectionClose(close), _) => Err(BrokerError::ConnectionClosed(close)),
            (_, Ok(AMQPClass::Connection(method))) => Ok(method),
            _ => Err(UNEXPECTED_METHOD.into()),
        };
    }
}

fn client_properties(name: &str) -> FieldTable {
    let capabilities = [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "publisher_confirms",
    ];
    table([
        ("product", text("xdelay")),
        ("version", text(env!("CARGO_PKG_VERSION"))),
        ("connection_name", text(&format!("xdelay {name}"))),
        (
            "capabilities",
            table(capabilities.map(|it| (it, true.into()))).into(),
        ),
    ])
}
