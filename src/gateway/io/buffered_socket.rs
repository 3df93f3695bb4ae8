//! Buffers the socket of one peer, the client or the broker: reads it into a session's input, and
//! writes the session's output to it.
//!
//! A peer that accepts no more bytes may still have sent some, so reading and writing fail
//! independently. Buffers are freed whenever the connection has to wait, so an idle connection has
//! none.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::shared_state::Gateway;
use crate::broker::Stream;
use crate::gateway::session::{InputBuffer, PeerActivity};
use crate::gateway::spill::SpillQueue;

/// The input buffer is allocated in multiples of this size.
const READ_BYTES: usize = 64 << 10;
/// At most this much output for one peer may wait in the temporary file.
const SPILL_BYTES_MAX: usize = 128 << 20;
/// Output is read back from the temporary file in pieces of this size.
const RELOAD_BYTES: usize = 128 << 10;

pub struct BufferedSocket {
    pub socket: Stream,
    /// These bytes were taken from the session's output. The socket has accepted the first
    /// `written` of them.
    writing: Vec<u8>,
    written: usize,
    /// This queue holds the output that follows `writing` and precedes what the session still has.
    spill: Option<Box<SpillQueue>>,
    /// This is the size of the input buffer's allocation. `BytesMut::capacity` would leave out the
    /// frames that were split off.
    inbox_bytes: usize,
    is_flushed: bool,
    is_closed: bool,
    /// The temporary file has lost some of this peer's output, so the connection has to end.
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

    /// Returns whether the peer has sent and received anything since the last call.
    pub fn take_activity(&mut self) -> PeerActivity {
        std::mem::take(&mut self.activity)
    }

    /// Returns true if the socket is closed for writing, so that further output is discarded.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Reads from the socket once. Returns the number of new bytes, which is zero at the end of the
    /// stream, or `None` if the read would block.
    pub fn read(&mut self, cx: &mut Context<'_>, input: &mut InputBuffer) -> Option<usize> {
        // Reusing the start of the buffer keeps the number of resident pages low.
        let unread = input.bytes.len();
        let is_short = unread == 0 || input.bytes.capacity() - unread < READ_BYTES / 4;
        if is_short && !input.bytes.try_reclaim(READ_BYTES / 2) {
            // Doubling the buffer would give each busy connection several times its largest frame.
            let capacity = (unread + unread / 8 + READ_BYTES / 2).next_multiple_of(READ_BYTES);
            self.reallocate(input, capacity);
        }
        match pin!(self.socket.read_buf(&mut input.bytes)).poll(cx) {
            Poll::Pending => None,
            Poll::Ready(Ok(count @ 1..)) => {
                self.activity.has_sent = true;
                Some(count)
            }
            Poll::Ready(_) => {
                input.ended = true;
                Some(0)
            }
        }
    }

    /// Frees the write buffer if it is empty, and shrinks the input buffer if it is under a quarter
    /// full.
    pub fn shrink(&mut self, input: &mut InputBuffer) {
        if self.written == self.writing.len() {
            (self.writing, self.written) = (Vec::new(), 0);
        }
        let unread = input.bytes.len();
        let head_bytes = input.waiting_frame.as_ref().map_or(0, |it| it.wire().len());
        if 4 * (head_bytes + unread) < self.inbox_bytes {
            self.reallocate(input, unread);
            input.detach_waiting_frame();
        }
    }

    fn reallocate(&mut self, input: &mut InputBuffer, capacity: usize) {
        let old = std::mem::replace(&mut input.bytes, BytesMut::with_capacity(capacity));
        input.bytes.extend_from_slice(&old);
        self.inbox_bytes = capacity;
    }

    /// Moves output that the peer has not accepted to the temporary file. Returns true if the
    /// output was moved.
    pub fn spill(&mut self, cx: &mut Context<'_>, output: &mut Vec<u8>, gateway: &Gateway) -> bool {
        let spill = self.spill.get_or_insert_with(|| {
            let fallback = Some(gateway.read_ahead_fallback.clone());
            SpillQueue::new(gateway.spill_file.clone(), fallback).into()
        });
        spill.len() < SPILL_BYTES_MAX && spill.poll_push(cx, output) == Poll::Ready(true)
    }

    /// Returns true if the socket has accepted any output since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Writes as much as the socket accepts. Returns true if this call emptied `output`.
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

    /// Returns true if every byte that [`Self::write`] took is written and flushed, or can never
    /// be.
    pub fn is_written(&self) -> bool {
        self.is_closed || (self.has_nothing_to_write() && self.is_flushed)
    }

    fn has_nothing_to_write(&self) -> bool {
        self.written == self.writing.len() && self.spill.is_none()
    }

    /// Shuts the socket down for writing, once all output is written. Returns true when it is shut
    /// down.
    pub fn close(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.is_closed && self.has_nothing_to_write() {
            self.is_closed = Pin::new(&mut self.socket).poll_shutdown(cx).is_ready();
        }
        self.is_closed
    }
}
