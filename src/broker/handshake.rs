//! This file logs in to a broker node over AMQP 0-9-1 and opens a vhost.

use std::sync::LazyLock;

use amq_protocol::uri::AMQPUserInfo;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::FramedRead;

use super::{BrokerError, Node, Stream};
use crate::amqp::methods::{self, ConnectionStart, OwnedMethod, Tuning};
use crate::amqp::{FrameCodec, FrameKind, Method, PROTOCOL_HEADER, Table, Value};

const HEARTBEAT_SECONDS: u16 = 10;
const FRAME_MAX: u32 = 1 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;

pub type Frames = FramedRead<Stream, FrameCodec>;

/// `Negotiated` holds what the sidecar and the broker agreed on in a connection's handshake.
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
    pub fn broker_major_minor(&self) -> Option<(u32, u32)> {
        let mut numbers = self.broker_version.split('.').map(|it| it.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    }

    /// Returns how many tasks of one kind may use the connection at a time, up to `most`.
    ///
    /// They get a quarter of the channel numbers, because a closed channel keeps its number until
    /// the broker has answered the close.
    pub(super) fn concurrent_users(&self, most: usize) -> usize {
        (usize::from(self.channel_max) / 4).clamp(1, most)
    }
}

/// Connects to `node`, logs in and opens `vhost`. The broker lists the connection under `name`.
pub async fn handshake(
    node: &Node,
    login: &AMQPUserInfo,
    vhost: &str,
    name: &str,
) -> Result<(Frames, Negotiated), BrokerError> {
    let codec = FrameCodec {
        frame_max: FRAME_MAX as usize,
    };
    let mut frames = FramedRead::with_capacity(node.dial().await?, codec, READ_BUFFER_BYTES);
    let start = send_and_receive(&mut frames, PROTOCOL_HEADER).await?;
    let start = ConnectionStart::parse(start.fields_of(methods::CONNECTION_START)?)?;

    let (mechanism, response) = node.sasl_response(login);
    let mut out = Vec::new();
    methods::start_ok(&client_properties(name), mechanism, &response).put(&mut out, 0);
    let tune = send_and_receive(&mut frames, &out).await?;
    let tuning = agree(
        node,
        Tuning::parse(tune.fields_of(methods::CONNECTION_TUNE)?)?,
    );

    out.clear();
    tuning.put(&mut out, methods::CONNECTION_TUNE_OK);
    methods::open_vhost(vhost).put(&mut out, 0);
    send_and_receive(&mut frames, &out).await?;

    let server = Table::parse(start.server_properties)?;
    let version = server.get_exact("version").and_then(Value::as_str);
    let negotiated = Negotiated {
        frame_max: tuning.frame_max as usize,
        channel_max: tuning.channel_max,
        heartbeat_seconds: tuning.heartbeat,
        user: login.username.clone(),
        vhost: vhost.into(),
        broker_version: version.unwrap_or_default().into(),
    };
    Ok((frames, negotiated))
}

/// Finds out whether the broker accepts a login, on a connection that is closed at once.
pub async fn try_login(node: &Node, login: &AMQPUserInfo, vhost: &str) -> Result<(), BrokerError> {
    let mut frames = match handshake(node, login, vhost, "token check").await {
        // The broker checks its limits on connections only after it has accepted the login.
        Err(BrokerError::ConnectionClosed(it)) if it.code == 530 && !it.is_vhost_refused() => {
            return Ok(());
        }
        outcome => outcome?.0,
    };
    let mut close = Vec::new();
    methods::put_normal_close(&mut close, 0);
    send_and_receive(&mut frames, &close).await.map(drop)
}

/// Takes the lowest of the broker's limit, the URL's and the sidecar's own. Zero means no limit.
fn agree(node: &Node, offer: Tuning) -> Tuning {
    let frame_max = [offer.frame_max, node.query.frame_max.unwrap_or(0)].into_iter();
    let channel_max = [offer.channel_max, node.query.channel_max.unwrap_or(0)].into_iter();
    Tuning {
        channel_max: channel_max.filter(|&it| it > 0).fold(u16::MAX, u16::min),
        frame_max: frame_max.filter(|&it| it > 0).fold(FRAME_MAX, u32::min),
        heartbeat: node.query.heartbeat.unwrap_or(HEARTBEAT_SECONDS),
    }
}

/// Sends `request`, and returns the broker's next method. A `connection.close` becomes an error.
async fn send_and_receive(frames: &mut Frames, request: &[u8]) -> Result<OwnedMethod, BrokerError> {
    const HUNG_UP: &str = "it hung up in the handshake; is the scheme right for this port?";
    frames.get_mut().write_all(request).await?;
    frames.get_mut().flush().await?;
    loop {
        let frame = frames.next().await;
        let frame = frame.ok_or_else(|| BrokerError::Lost(HUNG_UP.into()))??;
        if frame.kind != FrameKind::Heartbeat {
            return match Method::parse(frame.payload())? {
                Method::ConnectionClose(close) => Err(BrokerError::ConnectionClosed(close)),
                _ => Ok(OwnedMethod::parse(&frame)?),
            };
        }
    }
}

/// Each connection shows the broker this random name of the process.
pub static INSTANCE: LazyLock<String> =
    LazyLock::new(|| format!("{:016x}", getrandom::u64().unwrap_or(0)));

fn client_properties(name: &str) -> bytes::Bytes {
    let capabilities = [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "publisher_confirms",
    ];
    let capabilities = Table::from_iter(capabilities.map(|it| (it, true.into())));
    methods::table([
        ("product", "xdelay".into()),
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("connection_name", format!("xdelay {name}").as_str().into()),
        ("instance", INSTANCE.as_str().into()),
        ("capabilities", Value::table(&capabilities)),
    ])
}
