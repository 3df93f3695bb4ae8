//! One connection, shared by its channels.
//!
//! It stands in for a typed client on every road that a user's message takes, because it passes
//! messages as bytes and reports returns and confirms in the order that they came.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::channel::{Channel, ChannelEvent, Delivered};
use super::handshake::{Frames, Negotiated, handshake};
use super::token_renewal::TokenRenewal;
use super::{BrokerError, Endpoint, Node, Stream};
use crate::amqp::methods::{self, OwnedMethod};
use crate::amqp::{ContentAssembler, Frame, FrameCodec, FrameKind, HEARTBEAT, Malformed, Method};
use crate::amqp::{body_frame_capacity, parse_content_header, put_body};

/// Delivered bytes that all links together hold. Past it they stop reading, and the broker waits.
const DELIVERY_MEMORY_BYTES: u32 = 16 << 20;
static DELIVERY_MEMORY: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(DELIVERY_MEMORY_BYTES as usize).into());

/// A header frame cannot be split, so the broker sends it whatever its size. Headers that came by
/// another protocol are limited only by the broker's largest message, which is at most 512 MiB.
const HEADER_FRAME_MAX: usize = 1 << 30;
/// No frame that keeps to an agreed size is longer.
const AGREED_FRAME_MAX: usize = 2 << 20;
const READ_BYTES: usize = 64 << 10;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The connection closes when its last `Connection` and [`Channel`] are dropped.
#[derive(Clone)]
pub struct Connection {
    pub negotiated: Arc<Negotiated>,
    pub(super) shared: Arc<ConnectionIo>,
    _closer: Arc<DropGuard>,
}

pub(super) struct ConnectionIo {
    /// Bounded by what its users may have in flight.
    out: mpsc::UnboundedSender<Outbound>,
    /// How many of those are still in memory.
    unwritten: AtomicUsize,
    pub channels: Mutex<HashMap<u16, ChannelSlot>>,
    /// What [`super::topology`] has found out about the queues that it declared here.
    pub queue_versions: Mutex<HashMap<String, super::topology::QueueVersion>>,
    state: watch::Sender<ConnectionStatus>,
    closing: CancellationToken,
}

/// Whole frames, and then a body that is cut into frames as it is written.
#[derive(Default)]
pub(super) struct Outbound {
    pub frames: Vec<u8>,
    pub channel: u16,
    pub body: Bytes,
}

/// A channel number that is in use.
pub(super) enum ChannelSlot {
    Open(mpsc::UnboundedSender<ChannelEvent>),
    /// The broker closed it, and ignores its frames until the [`Channel`] is dropped.
    Refused,
    /// The [`Channel`] was dropped, and the broker has not answered yet.
    Closing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum ConnectionStatus {
    Open,
    Blocked,
    Closed(BrokerError),
}

impl Connection {
    /// `name` shows in the broker's list of connections.
    pub async fn open<'a>(
        endpoint: &'a Endpoint,
        vhost: &str,
        name: &str,
    ) -> Result<Self, BrokerError> {
        let connect = |node: &'a Node| async move {
            let login = node.login.current();
            let (frames, terms) = handshake(node, &login, vhost, name).await?;
            let (node, vhost) = (node.clone(), vhost.into());
            Ok((frames, terms, TokenRenewal { node, vhost, login }))
        };
        let (frames, terms, renewal) = endpoint.on_any_node(connect).await?;
        let terms = Arc::new(terms);
        let (out, queued) = mpsc::unbounded_channel();
        let shared = Arc::new(ConnectionIo {
            out,
            unwritten: AtomicUsize::new(0),
            channels: Mutex::default(),
            queue_versions: Mutex::default(),
            state: watch::Sender::new(ConnectionStatus::Open),
            closing: CancellationToken::new(),
        });
        tokio::spawn(shared.clone().run(frames, queued, terms.clone(), renewal));
        Ok(Self {
            negotiated: terms,
            _closer: shared.closing.clone().drop_guard().into(),
            shared,
        })
    }

    pub async fn channel(&self) -> Result<Channel, BrokerError> {
        let mut channel = self.channel_without_waiting()?;
        channel.next().await.map(|_| channel)
    }

    /// The channel's first event is the broker's answer to its opening.
    pub fn channel_without_waiting(&self) -> Result<Channel, BrokerError> {
        let (sender, events) = mpsc::unbounded_channel();
        let number = {
            let mut slots = self.shared.channels.lock();
            self.close_reason().map_or(Ok(()), Err)?;
            let free = (1..=self.negotiated.channel_max).find(|number| !slots.contains_key(number));
            let number =
                free.ok_or_else(|| BrokerError::Lost("no channel number is free".into()))?;
            slots.insert(number, ChannelSlot::Open(sender));
            number
        };
        let mut channel = Channel::new(self.clone(), number, events);
        channel.send(methods::open_channel());
        Ok(channel)
    }

    pub fn close_reason(&self) -> Option<BrokerError> {
        match &*self.shared.state.borrow() {
            ConnectionStatus::Closed(fault) => Some(fault.clone()),
            _ => None,
        }
    }

    /// Whether a broker alarm holds this connection's publishes back.
    pub fn is_blocked(&self) -> bool {
        *self.shared.state.borrow() == ConnectionStatus::Blocked
    }

    /// Waits until the connection is blocked, or until it is not.
    pub async fn await_blocked(&self, blocked: bool) -> Result<(), BrokerError> {
        let mut state = self.shared.state.subscribe();
        let other = if blocked {
            ConnectionStatus::Open
        } else {
            ConnectionStatus::Blocked
        };
        let _ = state.wait_for(|state| *state != other).await;
        self.close_reason().map_or(Ok(()), Err)
    }

    /// Whether all that was sent has left the sidecar's memory.
    pub fn is_written(&self) -> bool {
        self.shared.unwritten.load(Ordering::Relaxed) == 0
    }

    /// Starts what [`Self::close`] waits for.
    pub fn begin_close(&self) {
        self.shared.closing.cancel();
    }

    /// Closes the connection once the broker has read what was sent.
    pub async fn close(&self) {
        self.begin_close();
        self.closed().await;
    }

    /// Waits for the connection to end, and says why it did.
    pub async fn closed(&self) -> BrokerError {
        let mut state = self.shared.state.subscribe();
        let _ = state
            .wait_for(|it| matches!(it, ConnectionStatus::Closed(_)))
            .await;
        self.close_reason().unwrap_or_else(closed)
    }
}

impl ConnectionIo {
    pub fn write(&self, outbound: Outbound) {
        self.unwritten.fetch_add(1, Ordering::Relaxed);
        let _ = self.out.send(outbound);
    }

    /// Sends the frames that `put` writes.
    pub fn send(&self, put: impl FnOnce(&mut Vec<u8>)) {
        let mut out = Vec::new();
        put(&mut out);
        self.write(out.into());
    }

    async fn run(
        self: Arc<Self>,
        mut frames: Frames,
        mut queued: mpsc::UnboundedReceiver<Outbound>,
        terms: Arc<Negotiated>,
        renewal: TokenRenewal,
    ) {
        let heartbeat = match terms.heartbeat_seconds {
            0 => Duration::MAX,
            seconds => Duration::from_secs(seconds.into()),
        };
        let unread = std::mem::take(frames.read_buffer_mut());
        let (reader, writer) = tokio::io::split(frames.into_inner());
        let mut writer = BufWriter::with_capacity(64 << 10, writer);
        let close = async {
            self.closing.cancelled().await;
            self.send(|out| methods::put_normal_close(out, 0));
            tokio::time::sleep(CLOSE_TIMEOUT).await;
        };
        let fault = tokio::select! {
            Err(error) = write(&mut writer, &mut queued, &self.unwritten, heartbeat / 2, terms.frame_max) => error.into(),
            Err(fault) = self.read(reader, unread, heartbeat.saturating_mul(2)) => fault,
            () = close => closed(),
            never = renewal.run(|method| self.send(|out| method.put(out, 0))) => match never {},
        };
        let farewell = matches!(fault, BrokerError::ConnectionClosed(_));
        {
            let mut slots = self.channels.lock();
            self.state.send_replace(ConnectionStatus::Closed(fault));
            slots.clear();
        }
        if farewell {
            let out = methods::CONNECTION_CLOSE_OK_FRAME;
            let answer = async { writer.write_all(out).await.and(writer.flush().await) };
            let _ = timeout(CLOSE_TIMEOUT, answer).await;
        }
    }

    async fn read(
        &self,
        mut socket: ReadHalf<Stream>,
        mut buffer: BytesMut,
        silence_max: Duration,
    ) -> Result<(), BrokerError> {
        let codec = FrameCodec {
            frame_max: HEADER_FRAME_MAX,
        };
        let mut incoming = HashMap::default();
        // The room for a frame that is larger than any that was agreed.
        let mut room = None;
        loop {
            let Some(frame) = codec.split(&mut buffer)? else {
                let length = FrameCodec::next_length(&buffer);
                if length > AGREED_FRAME_MAX && room.is_none() {
                    room = reserve_memory(u64::MAX).await;
                }
                if length > buffer.capacity() || buffer.capacity() - buffer.len() < 1024 {
                    buffer.reserve(length.saturating_sub(buffer.len()).max(READ_BYTES));
                }
                let read = timeout(silence_max, socket.read_buf(&mut buffer)).await;
                if read
                    .map_err(|_| BrokerError::Lost("the broker's heartbeats stopped".into()))??
                    == 0
                {
                    return Err(BrokerError::Lost("the broker hung up".into()));
                }
                continue;
            };
            if room.is_some() {
                buffer = BytesMut::from(&buffer[..]);
            }
            match (frame.kind, room.take()) {
                (FrameKind::Heartbeat, _) => {}
                (FrameKind::Method, _) => self.on_method(frame, &mut incoming)?,
                (FrameKind::Header | FrameKind::Body, room) => {
                    self.on_content(frame, room, &mut incoming).await?
                }
            }
        }
    }

    fn on_method(
        &self,
        frame: Frame,
        incoming: &mut HashMap<u16, PartialMessage>,
    ) -> Result<(), BrokerError> {
        let number = frame.channel;
        match Method::parse(frame.payload())? {
            Method::Deliver(_) | Method::GetOk(_) | Method::Return(_) => {
                incoming.insert(number, (frame, ContentAssembler::default(), None));
            }
            Method::Ack(settle) => self.send_event(number, ChannelEvent::Ack(settle)),
            Method::Nack(settle) | Method::Reject(settle) => {
                self.send_event(number, ChannelEvent::Nack(settle))
            }
            Method::ConnectionClose(close) => return Err(BrokerError::ConnectionClosed(close)),
            Method::ChannelClose(close) => match self.channels.lock().get_mut(&number) {
                Some(slot @ ChannelSlot::Open(_)) => {
                    if let ChannelSlot::Open(events) = std::mem::replace(slot, ChannelSlot::Refused)
                    {
                        let _ = events.send(ChannelEvent::Closed(close));
                    }
                }
                _ => self.send(|out| {
                    methods::put_without_fields(out, number, methods::CHANNEL_CLOSE_OK)
                }),
            },
            Method::Other(methods::CONNECTION_CLOSE_OK) => return Err(closed()),
            Method::Other(methods::CONNECTION_BLOCKED) => {
                self.state.send_replace(ConnectionStatus::Blocked);
            }
            Method::Other(methods::CONNECTION_UNBLOCKED) => {
                self.state.send_replace(ConnectionStatus::Open);
            }
            Method::Other(methods::CHANNEL_CLOSE_OK) => drop(self.channels.lock().remove(&number)),
            Method::Publish(_) | Method::Other(_) => {
                self.send_event(number, ChannelEvent::Reply(OwnedMethod::parse(&frame)?));
            }
        }
        Ok(())
    }

    async fn on_content(
        &self,
        frame: Frame,
        frame_room: Option<OwnedSemaphorePermit>,
        incoming: &mut HashMap<u16, PartialMessage>,
    ) -> Result<(), BrokerError> {
        let stray = Malformed("content without a method");
        let (method, assembly, room) = incoming.get_mut(&frame.channel).ok_or(stray)?;
        let event = match (assembly.push(&frame)?, Method::parse(method.payload())?) {
            (Some(content), Method::Return(_)) => Some(ChannelEvent::Return(content)),
            // A return is a copy of what release holds, and so is bounded already.
            (content, Method::Deliver(delivery) | Method::GetOk(delivery)) => {
                if frame.kind == FrameKind::Header {
                    let (body_bytes, properties) = parse_content_header(frame.payload())?;
                    let bytes = body_bytes.saturating_add(properties.len() as u64);
                    *room = match frame_room {
                        Some(room) => Some(room),
                        None => reserve_memory(bytes).await,
                    };
                }
                content.map(|content| {
                    ChannelEvent::Delivered(Delivered {
                        consumer_tag: method.share(delivery.consumer_tag),
                        tag: delivery.tag,
                        redelivered: delivery.redelivered,
                        exchange: method.share(delivery.exchange),
                        routing_key: method.share(delivery.routing_key),
                        content,
                        memory_permit: room.take(),
                    })
                })
            }
            _ => None,
        };
        if let Some(event) = event {
            incoming.remove(&frame.channel);
            self.send_event(frame.channel, event);
        }
        Ok(())
    }

    fn send_event(&self, number: u16, event: ChannelEvent) {
        if let Some(ChannelSlot::Open(events)) = self.channels.lock().get(&number) {
            let _ = events.send(event);
        }
    }
}

impl From<Vec<u8>> for Outbound {
    fn from(frames: Vec<u8>) -> Self {
        Self {
            frames,
            ..Self::default()
        }
    }
}

/// A message whose frames are still coming, behind its method.
type PartialMessage = (Frame, ContentAssembler, Option<OwnedSemaphorePermit>);

/// A message that is larger than the budget takes all of it.
async fn reserve_memory(bytes: u64) -> Option<OwnedSemaphorePermit> {
    let bytes = bytes.min(DELIVERY_MEMORY_BYTES.into()) as u32;
    DELIVERY_MEMORY.clone().acquire_many_owned(bytes).await.ok()
}

async fn write(
    writer: &mut BufWriter<WriteHalf<Stream>>,
    queued: &mut mpsc::UnboundedReceiver<Outbound>,
    unwritten: &AtomicUsize,
    silence_max: Duration,
    frame_max: usize,
) -> std::io::Result<()> {
    loop {
        let next = timeout(silence_max, queued.recv()).await.ok().flatten();
        let count = usize::from(next.is_some());
        let Outbound {
            mut frames,
            channel,
            body,
        } = next.unwrap_or_else(|| HEARTBEAT.to_vec().into());
        writer.write_all(&frames).await?;
        for part in body.chunks(body_frame_capacity(frame_max)) {
            frames.clear();
            put_body(&mut frames, channel, part);
            writer.write_all(&frames).await?;
        }
        unwritten.fetch_sub(count, Ordering::Relaxed);
        if queued.is_empty() {
            writer.flush().await?;
        }
    }
}

fn closed() -> BrokerError {
    BrokerError::Lost("the connection is closed".into())
}
