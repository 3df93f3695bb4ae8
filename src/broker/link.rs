//! One connection, shared by its channels.
//!
//! It stands in for a typed client on every road that a user's message takes, because it passes
//! messages as bytes and reports returns and confirms in the order that they came.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel, connection};
use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::channel::{Channel, Delivered, Event};
use super::handshake::{Frames, Terms, handshake};
use super::renewal::Renewal;
use super::{Endpoint, Fault, Stream, methods};
use crate::amqp::{Assembly, Frame, FrameCodec, FrameKind, HEARTBEAT, Malformed, Method};
use crate::amqp::{body_room, content_header, put_body, put_method};

/// Delivered bytes that all links together hold. Past it they stop reading, and the broker waits.
const INBOUND_BYTES: u32 = 16 << 20;
static INBOUND: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(INBOUND_BYTES as usize).into());

/// A header frame cannot be split, so the broker sends it whatever its size. Headers that came by
/// another protocol are limited only by the broker's largest message, which is at most 512 MiB.
const HEADER_FRAME_MAX: usize = 1 << 30;
/// No frame that keeps to an agreed size is longer.
const AGREED_FRAME_MAX: usize = 2 << 20;
const READ_BYTES: usize = 64 << 10;

const CLOSE_PATIENCE: Duration = Duration::from_secs(1);

/// The connection closes when its last `Link` and [`Channel`] are dropped.
#[derive(Clone)]
pub struct Link {
    pub terms: Arc<Terms>,
    pub(super) shared: Arc<Shared>,
    _closer: Arc<DropGuard>,
}

pub(super) struct Shared {
    /// Bounded by what its users may have in flight.
    out: mpsc::UnboundedSender<Outbound>,
    /// How many of those are still in memory.
    unwritten: AtomicUsize,
    pub slots: Mutex<HashMap<u16, Slot>>,
    /// What [`super::topology`] has found out about the queues that it declared here.
    pub queue_ages: Mutex<HashMap<String, super::topology::Age>>,
    state: watch::Sender<State>,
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
pub(super) enum Slot {
    Open(mpsc::UnboundedSender<Event>),
    /// The broker closed it, and ignores its frames until the [`Channel`] is dropped.
    Refused,
    /// The [`Channel`] was dropped, and the broker has not answered yet.
    Closing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    Open,
    Blocked,
    Closed(Fault),
}

impl Link {
    /// `name` shows in the broker's list of connections.
    pub async fn open(endpoint: &Endpoint, vhost: &str, name: &str) -> Result<Self, Fault> {
        let connect = |node| handshake(node, vhost, name);
        let (frames, terms, renewal) = endpoint.on_any_node(connect).await?;
        let terms = Arc::new(terms);
        let (out, queued) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            out,
            unwritten: AtomicUsize::new(0),
            slots: Mutex::default(),
            queue_ages: Mutex::default(),
            state: watch::Sender::new(State::Open),
            closing: CancellationToken::new(),
        });
        tokio::spawn(shared.clone().run(frames, queued, terms.clone(), renewal));
        Ok(Self {
            terms,
            _closer: shared.closing.clone().drop_guard().into(),
            shared,
        })
    }

    pub async fn channel(&self) -> Result<Channel, Fault> {
        let mut channel = self.channel_without_waiting()?;
        channel.next().await.map(|_| channel)
    }

    /// The channel's first event is the broker's answer to its opening.
    pub fn channel_without_waiting(&self) -> Result<Channel, Fault> {
        let (sender, events) = mpsc::unbounded_channel();
        let number = {
            let mut slots = self.shared.slots.lock();
            self.fault().map_or(Ok(()), Err)?;
            let free = (1..=self.terms.channel_max).find(|number| !slots.contains_key(number));
            let number = free.ok_or_else(|| Fault::Lost("no channel number is free".into()))?;
            slots.insert(number, Slot::Open(sender));
            number
        };
        let mut channel = Channel::new(self.clone(), number, events);
        channel.send(methods::open_channel())?;
        Ok(channel)
    }

    pub fn fault(&self) -> Option<Fault> {
        match &*self.shared.state.borrow() {
            State::Closed(fault) => Some(fault.clone()),
            _ => None,
        }
    }

    /// Whether a broker alarm holds this connection's publishes back.
    pub fn is_blocked(&self) -> bool {
        *self.shared.state.borrow() == State::Blocked
    }

    /// Waits until the connection is blocked, or until it is not.
    pub async fn await_blocked(&self, blocked: bool) -> Result<(), Fault> {
        let mut state = self.shared.state.subscribe();
        let other = if blocked { State::Open } else { State::Blocked };
        let _ = state.wait_for(|state| *state != other).await;
        self.fault().map_or(Ok(()), Err)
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
    pub async fn closed(&self) -> Fault {
        let mut state = self.shared.state.subscribe();
        let _ = state.wait_for(|it| matches!(it, State::Closed(_))).await;
        self.fault().unwrap_or_else(closed)
    }
}

impl Shared {
    pub fn write(&self, outbound: Outbound) {
        self.unwritten.fetch_add(1, Ordering::Relaxed);
        let _ = self.out.send(outbound);
    }

    pub fn send(&self, channel: u16, method: AMQPClass) -> Result<(), Malformed> {
        let mut out = Vec::new();
        put_method(&mut out, channel, method)?;
        self.write(out.into());
        Ok(())
    }

    async fn run(
        self: Arc<Self>,
        mut frames: Frames<Stream>,
        mut queued: mpsc::UnboundedReceiver<Outbound>,
        terms: Arc<Terms>,
        renewal: Renewal,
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
            let _ = self.send(0, methods::close_connection());
            tokio::time::sleep(CLOSE_PATIENCE).await;
        };
        let fault = tokio::select! {
            Err(error) = write(&mut writer, &mut queued, &self.unwritten, heartbeat / 2, terms.frame_max) => error.into(),
            Err(fault) = self.read(reader, unread, heartbeat.saturating_mul(2)) => fault,
            () = close => closed(),
            never = renewal.run(|method| _ = self.send(0, method)) => match never {},
        };
        let farewell = matches!(fault, Fault::Connection(_));
        {
            let mut slots = self.slots.lock();
            self.state.send_replace(State::Closed(fault));
            slots.clear();
        }
        let mut out = Vec::new();
        if farewell && put_method(&mut out, 0, methods::connection_closed()).is_ok() {
            let answer = async { writer.write_all(&out).await.and(writer.flush().await) };
            let _ = timeout(CLOSE_PATIENCE, answer).await;
        }
    }

    async fn read(
        &self,
        mut socket: ReadHalf<Stream>,
        mut buffer: BytesMut,
        silence_max: Duration,
    ) -> Result<(), Fault> {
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
                    room = take_room(u64::MAX).await;
                }
                if length > buffer.capacity() || buffer.capacity() - buffer.len() < 1024 {
                    buffer.reserve(length.saturating_sub(buffer.len()).max(READ_BYTES));
                }
                let read = timeout(silence_max, socket.read_buf(&mut buffer)).await;
                if read.map_err(|_| Fault::Lost("the broker's heartbeats stopped".into()))?? == 0 {
                    return Err(Fault::Lost("the broker hung up".into()));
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

    fn on_method(&self, frame: Frame, incoming: &mut HashMap<u16, Incoming>) -> Result<(), Fault> {
        let number = frame.channel;
        match Method::parse(frame.payload())? {
            Method::Deliver(_) | Method::GetOk(_) | Method::Return(_) => {
                incoming.insert(number, (frame, Assembly::default(), None));
            }
            Method::Ack(settle) => self.pass(number, Event::Ack(settle)),
            Method::Nack(settle) | Method::Reject(settle) => self.pass(number, Event::Nack(settle)),
            Method::ConnectionClose(close) => return Err(Fault::Connection(close)),
            Method::ChannelClose(close) => match self.slots.lock().get_mut(&number) {
                Some(slot @ Slot::Open(_)) => {
                    if let Slot::Open(events) = std::mem::replace(slot, Slot::Refused) {
                        let _ = events.send(Event::Closed(close));
                    }
                }
                _ => self.send(number, methods::channel_closed())?,
            },
            Method::Publish(_) | Method::Other(..) => match frame.class()? {
                AMQPClass::Connection(connection::AMQPMethod::CloseOk(_)) => return Err(closed()),
                AMQPClass::Connection(connection::AMQPMethod::Blocked(_)) => {
                    self.state.send_replace(State::Blocked);
                }
                AMQPClass::Connection(connection::AMQPMethod::Unblocked(_)) => {
                    self.state.send_replace(State::Open);
                }
                AMQPClass::Channel(channel::AMQPMethod::CloseOk(_)) => {
                    self.slots.lock().remove(&number);
                }
                method => self.pass(number, Event::Method(method.into())),
            },
        }
        Ok(())
    }

    async fn on_content(
        &self,
        frame: Frame,
        frame_room: Option<OwnedSemaphorePermit>,
        incoming: &mut HashMap<u16, Incoming>,
    ) -> Result<(), Fault> {
        let stray = Malformed("content without a method");
        let (method, assembly, room) = incoming.get_mut(&frame.channel).ok_or(stray)?;
        let event = match (assembly.push(&frame)?, Method::parse(method.payload())?) {
            (Some(content), Method::Return(_)) => Some(Event::Return(content)),
            // A return is a copy of what release holds, and so is bounded already.
            (content, Method::Deliver(delivery) | Method::GetOk(delivery)) => {
                if frame.kind == FrameKind::Header {
                    let (body_bytes, properties) = content_header(frame.payload())?;
                    let bytes = body_bytes.saturating_add(properties.len() as u64);
                    *room = match frame_room {
                        Some(room) => Some(room),
                        None => take_room(bytes).await,
                    };
                }
                content.map(|content| {
                    Event::Delivered(Delivered {
                        consumer_tag: method.share(delivery.consumer_tag),
                        tag: delivery.tag,
                        redelivered: delivery.redelivered,
                        exchange: method.share(delivery.exchange),
                        routing_key: method.share(delivery.routing_key),
                        content,
                        room: room.take(),
                    })
                })
            }
            _ => None,
        };
        if let Some(event) = event {
            incoming.remove(&frame.channel);
            self.pass(frame.channel, event);
        }
        Ok(())
    }

    fn pass(&self, number: u16, event: Event) {
        if let Some(Slot::Open(events)) = self.slots.lock().get(&number) {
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
type Incoming = (Frame, Assembly, Option<OwnedSemaphorePermit>);

/// A message that is larger than the budget takes all of it.
async fn take_room(bytes: u64) -> Option<OwnedSemaphorePermit> {
    let bytes = bytes.min(INBOUND_BYTES.into()) as u32;
    INBOUND.clone().acquire_many_owned(bytes).await.ok()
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
        for part in body.chunks(body_room(frame_max)) {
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

fn closed() -> Fault {
    Fault::Lost("the connection is closed".into())
}
