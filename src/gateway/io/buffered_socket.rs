//! One peer's socket, read into a session's inbox and written from its output.
//!
//! A peer that takes no more may still have sent something, so the two directions fail apart.
//! Buffers are freed whenever the connection has to wait, so an idle one has none.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::shared_state::Gateway;
use crate::broker::Stream;
use crate::gateway::session::{InputBuffer, PeerActivity};
use crate::gateway::spill::SpillQueue;

/// Room for one read.
const READ_BYTES: usize = 64 << 10;
/// The most that may wait in the temporary file for one peer.
const SPILL_BYTES_MAX: usize = 128 << 20;
/// How much is read back from that file at a time.
const RELOAD_BYTES: usize = 128 << 10;

pub struct BufferedSocket {
    pub socket: Stream,
    /// Taken from the session, and written up to `written`.
    writing: Vec<u8>,
    written: usize,
    /// What is written after `writing`, and ahead of the session's output.
    spill: Option<Box<SpillQueue>>,
    /// The size of the inbox's allocation. Its `capacity` leaves out what was split off.
    inbox_bytes: usize,
    is_flushed: bool,
    is_closed: bool,
    /// Output was lost on this side, so the connection has to end.
    pub has_lost_output: bool,
    has_progressed: bool,
    activity: PeerActivity,
}

impl BufferedSocket {
    pub fn new(stream: Stream) -> Self {
        Self {
            socket: stream,
            writing: Vec::new(),
            written: 0,
            spill: None,
            inbox_bytes: 0,
            is_flushed: true,
            is_closed: false,
            has_lost_output: false,
            has_progressed: false,
            activity: PeerActivity::default(),
        }
    }

    /// What the peer did since the last call.
    pub fn take_activity(&mut self) -> PeerActivity {
        std::mem::take(&mut self.activity)
    }

    /// Whether what is written is thrown away.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Reads once, and gives the number of new bytes if that changed the inbox.
    pub fn read(&mut self, cx: &mut Context<'_>, inbox: &mut InputBuffer) -> Option<usize> {
        // Starting over at the front keeps the touched pages few.
        let unread = inbox.bytes.len();
        let is_short = unread == 0 || inbox.bytes.capacity() - unread < READ_BYTES / 4;
        if is_short && !inbox.bytes.try_reclaim(READ_BYTES / 2) {
            // Doubling would give each busy connection several times its largest frame.
            let capacity = (unread + unread / 8 + READ_BYTES / 2).next_multiple_of(READ_BYTES);
            self.reallocate(inbox, capacity);
        }
        match pin!(self.socket.read_buf(&mut inbox.bytes)).poll(cx) {
            Poll::Pending => None,
            Poll::Ready(Ok(count @ 1..)) => {
                self.activity.has_sent = true;
                Some(count)
            }
            Poll::Ready(_) => {
                inbox.ended = true;
                Some(0)
            }
        }
    }

    /// Frees the buffers that are empty, and shrinks an inbox that is nearly so.
    pub fn shrink(&mut self, inbox: &mut InputBuffer) {
        if self.written == self.writing.len() {
            (self.writing, self.written) = (Vec::new(), 0);
        }
        let unread = inbox.bytes.len();
        let head_bytes = inbox.waiting_frame.as_ref().map_or(0, |it| it.wire().len());
        if 4 * (head_bytes + unread) < self.inbox_bytes {
            self.reallocate(inbox, unread);
            inbox.detach_waiting_frame();
        }
    }

    fn reallocate(&mut self, inbox: &mut InputBuffer, capacity: usize) {
        let old = std::mem::replace(&mut inbox.bytes, BytesMut::with_capacity(capacity));
        inbox.bytes.extend_from_slice(&old);
        self.inbox_bytes = capacity;
    }

    /// Moves output that the peer has not taken to the temporary file. Says whether any was moved.
    pub fn spill(&mut self, cx: &mut Context<'_>, output: &mut Vec<u8>, gateway: &Gateway) -> bool {
        let spill = self.spill.get_or_insert_with(|| {
            let fallback = Some(gateway.read_ahead_fallback.clone());
            SpillQueue::new(gateway.spill_file.clone(), fallback).into()
        });
        spill.len() < SPILL_BYTES_MAX && spill.poll_push(cx, output) == Poll::Ready(true)
    }

    /// Whether the peer has taken anything since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Writes what the socket takes, and says whether that emptied `output`.
    pub fn write(&mut self, cx: &mut Context<'_>, output: &mut Vec<u8>) -> bool {
        let had_output = !output.is_empty();
        while !self.is_closed {
            let stream = Pin::new(&mut self.socket);
            if self.written < self.writing.len() {
                match stream.poll_write(cx, &self.writing[self.written..]) {
                    Poll::Pending => break,
                    Poll::Ready(Ok(count @ 1..)) => {
                        self.written += count;
                        self.has_progressed = true;
                        (self.activity.has_received, self.is_flushed) = (true, false);
                    }
                    Poll::Ready(_) => self.is_closed = true,
                }
            } else if let Some(spill) = &mut self.spill {
                match spill.poll_pop(cx, RELOAD_BYTES) {
                    Poll::Pending => break,
                    Poll::Ready(Ok(bytes)) => (self.writing, self.written) = (bytes, 0),
                    Poll::Ready(Err(error)) => {
                        tracing::warn!("the gateway cannot read its temporary file: {error}");
                        (self.is_closed, self.has_lost_output) = (true, true);
                    }
                }
                self.spill.take_if(|it| it.is_empty());
            } else if !output.is_empty() {
                self.writing.clear();
                self.written = 0;
                std::mem::swap(&mut self.writing, output);
            } else {
                self.is_flushed = self.is_flushed || stream.poll_flush(cx).is_ready();
                break;
            }
        }
        if self.is_closed {
            output.clear();
            (self.written, self.spill) = (self.writing.len(), None);
        }
        had_output && output.is_empty()
    }

    /// Whether the socket has taken all that [`Self::write`] has.
    pub fn is_written(&self) -> bool {
        self.is_closed || (self.has_nothing_to_write() && self.is_flushed)
    }

    fn has_nothing_to_write(&self) -> bool {
        self.written == self.writing.len() && self.spill.is_none()
    }

    /// Tells the peer that no more comes, once all is written. Says whether that is done.
    pub fn close(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.is_closed && self.has_nothing_to_write() {
            self.is_closed = Pin::new(&mut self.socket).poll_shutdown(cx).is_ready();
        }
        self.is_closed
    }
}
