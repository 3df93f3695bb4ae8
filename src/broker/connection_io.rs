//! This file has the task that reads and writes the socket of one [`super::Connection`].
//!
//! The task writes what the channels have queued, sends heartbeats, and turns the broker's frames
//! into [`ChannelEvent`]s. Each channel gets its events in the order in which the broker sent them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::handshake::{Frames, Negotiated};
use super::token_renewal::TokenRenewal;
use super::{BrokerError, Stream};
use crate::amqp::methods::{self, Acknowledgement, Close, Method, OwnedMethod};
use crate::amqp::{Content, ContentAssembler, Frame, FrameCodec, FrameKind, HEARTBEAT, Malformed};
use crate::amqp::{body_frame_capacity, parse_content_header, put_body};

/// All connections together hold at most this many bytes of deliveries. At the limit they stop
/// reading, and the broker waits.
const DELIVERY_MEMORY_BYTES: u32 = 16 << 20;
static DELIVERY_MEMORY: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(DELIVERY_MEMORY_BYTES as usize).into());

/// A header frame cannot be split, so the broker sends it whatever its size. Headers that were
/// published over another protocol are limited only by the broker's largest message, which is at
/// most 512 MiB.
const HEADER_FRAME_MAX: usize = 1 << 30;
/// A frame that respects the negotiated frame size is never longer than this.
const AGREED_FRAME_MAX: usize = 2 << 20;
const READ_BYTES: usize = 64 << 10;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum ChannelEvent {
    Delivered(Delivered),
    /// A return arrives ahead of the ack for the same message.
    Return(Content),
    Ack(Acknowledgement),
    Nack(Acknowledgement),
    /// Any other method that the broker sends on the channel is a reply.
    Reply(OwnedMethod),
    /// The broker has closed the channel. [`super::Channel`] reports this event as a
    /// [`BrokerError`].
    Closed(Close),
}

#[derive(Debug)]
pub struct Delivered {
    pub consumer_tag: Bytes,
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: Bytes,
    pub routing_key: Bytes,
    pub content: Content,
    /// The permit is this message's share of the memory for deliveries. Keep it for as long as any
    /// copy of the message exists.
    pub memory_permit: Option<OwnedSemaphorePermit>,
}

/// `ConnectionIo` is the state that a connection's task shares with the connection's handles and
/// channels.
pub(super) struct ConnectionIo {
    /// This queue needs no bound, because the connection's users limit what they have in flight.
    out: mpsc::UnboundedSender<Outbound>,
    /// This counts the items of `out` that have not been written yet.
    pub unwritten: AtomicUsize,
    pub channels: Mutex<HashMap<u16, ChannelSlot>>,
    /// [`super::topology`] remembers here which of the queues that it has declared are outdated.
    pub is_queue_outdated: Mutex<HashMap<String, bool>>,
    pub state: watch::Sender<ConnectionStatus>,
    pub closing: CancellationToken,
}

/// An `Outbound` is some complete frames, followed by a body that is cut into frames as it is
/// written.
#[derive(Default)]
pub(super) struct Outbound {
    pub frames: Vec<u8>,
    pub channel: u16,
    pub body: Bytes,
}

/// A `ChannelSlot` is the state of a channel number that is in use.
pub(super) enum ChannelSlot {
    Open(mpsc::UnboundedSender<ChannelEvent>),
    /// The broker has closed the channel, and ignores its frames until the owner drops it.
    Refused,
    /// The owner has dropped the channel, and the broker has not answered the close yet.
    Closing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum ConnectionStatus {
    Open,
    Blocked,
    Closed(BrokerError),
}

impl ConnectionIo {
    /// Starts the task that serves the socket until the connection ends.
    pub fn spawn(frames: Frames, negotiated: Arc<Negotiated>, renewal: TokenRenewal) -> Arc<Self> {
        let (out, queued) = mpsc::unbounded_channel();
        let io = Arc::new(Self {
            out,
            unwritten: AtomicUsize::new(0),
            channels: Mutex::default(),
            is_queue_outdated: Mutex::default(),
            state: watch::Sender::new(ConnectionStatus::Open),
            closing: CancellationToken::new(),
        });
        tokio::spawn(io.clone().run(frames, queued, negotiated, renewal));
        io
    }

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
        negotiated: Arc<Negotiated>,
        renewal: TokenRenewal,
    ) {
        let heartbeat = match negotiated.heartbeat_seconds {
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
        let error = tokio::select! {
            Err(error) = write(&mut writer, &mut queued, &self.unwritten, heartbeat / 2, negotiated.frame_max) => error.into(),
            Err(error) = self.read(reader, unread, heartbeat.saturating_mul(2)) => error,
            () = close => closed(),
            never = renewal.run(|method| self.send(|out| method.put(out, 0))) => match never {},
        };
        let owes_close_ok = matches!(error, BrokerError::ConnectionClosed(_));
        {
            let mut slots = self.channels.lock();
            self.state.send_replace(ConnectionStatus::Closed(error));
            slots.clear();
        }
        if owes_close_ok {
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
        // A frame beyond the negotiated size takes the whole memory for deliveries before it is
        // read.
        let mut permit = None;
        loop {
            let Some(frame) = codec.split(&mut buffer)? else {
                let length = FrameCodec::next_length(&buffer);
                if length > AGREED_FRAME_MAX && permit.is_none() {
                    permit = reserve_memory(u64::MAX).await;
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
            if permit.is_some() {
                // A new buffer lets the oversized frame's memory be freed together with the frame.
                buffer = BytesMut::from(&buffer[..]);
            }
            match (frame.kind, permit.take()) {
                (FrameKind::Heartbeat, _) => {}
                (FrameKind::Method, _) => self.on_method(frame, &mut incoming)?,
                (FrameKind::Header | FrameKind::Body, permit) => {
                    self.on_content(frame, permit, &mut incoming).await?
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
            Method::Ack(ack) => self.send_event(number, ChannelEvent::Ack(ack)),
            Method::Nack(ack) | Method::Reject(ack) => {
                self.send_event(number, ChannelEvent::Nack(ack))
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
        frame_permit: Option<OwnedSemaphorePermit>,
        incoming: &mut HashMap<u16, PartialMessage>,
    ) -> Result<(), BrokerError> {
        let stray = Malformed("content without a method");
        let (method, assembler, permit) = incoming.get_mut(&frame.channel).ok_or(stray)?;
        let event = match (assembler.push(&frame)?, Method::parse(method.payload())?) {
            (Some(content), Method::Return(_)) => Some(ChannelEvent::Return(content)),
            // Only deliveries take memory. A return is a copy of a message that release has
            // budgeted already.
            (content, Method::Deliver(delivery) | Method::GetOk(delivery)) => {
                if frame.kind == FrameKind::Header {
                    let (body_bytes, properties) = parse_content_header(frame.payload())?;
                    let bytes = body_bytes.saturating_add(properties.len() as u64);
                    *permit = match frame_permit {
                        Some(permit) => Some(permit),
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
                        memory_permit: permit.take(),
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

/// A `PartialMessage` is the method frame of a message, the content that has arrived so far, and
/// the message's memory permit.
type PartialMessage = (Frame, ContentAssembler, Option<OwnedSemaphorePermit>);

/// Waits for a share of the memory for deliveries. A message that is larger than that memory takes
/// all of it.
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

pub(super) fn closed() -> BrokerError {
    BrokerError::Lost("the connection is closed".into())
}
