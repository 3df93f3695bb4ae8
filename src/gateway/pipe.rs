//! One peer's socket, read into a session's inbox and written from its output.
//!
//! A peer that takes no more may still have sent something, so the two directions fail apart.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::session::{Activity, Inbox};
use super::socket::Socket;
use crate::broker::Stream;

/// Room for one read. Pages that a quiet connection never fills cost it nothing.
const READ_BYTES: usize = 64 << 10;
/// A buffer that grew past this is not kept.
const KEPT_BYTES: usize = 512 << 10;

pub struct Pipe {
    pub socket: Socket,
    /// Taken from the session, and written up to `written`.
    writing: Vec<u8>,
    written: usize,
    is_flushed: bool,
    is_closed: bool,
    activity: Activity,
}

impl Pipe {
    pub fn new(stream: Stream) -> Self {
        Self {
            socket: Socket::new(stream),
            writing: Vec::new(),
            written: 0,
            is_flushed: true,
            is_closed: false,
            activity: Activity::default(),
        }
    }

    /// What the peer did since the last call.
    pub fn take_activity(&mut self) -> Activity {
        std::mem::take(&mut self.activity)
    }

    /// Whether what is written is thrown away.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Reads once, and says whether that changed the inbox.
    pub fn read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox) -> bool {
        // Starting over at the front keeps the touched pages few.
        let unread = inbox.bytes.len();
        let is_short = unread == 0 || inbox.bytes.capacity() - unread < READ_BYTES / 4;
        if (is_short && !inbox.bytes.try_reclaim(READ_BYTES / 2))
            || (unread == 0 && inbox.bytes.capacity() > KEPT_BYTES)
        {
            // Doubling would give each busy connection several times its largest frame.
            let capacity = (unread + unread / 8 + READ_BYTES / 2).next_multiple_of(READ_BYTES);
            let old = std::mem::replace(&mut inbox.bytes, BytesMut::with_capacity(capacity));
            inbox.bytes.extend_from_slice(&old);
        }
        match pin!(self.socket.read_buf(&mut inbox.bytes)).poll(cx) {
            Poll::Pending => return false,
            Poll::Ready(Ok(1..)) => self.activity.has_spoken = true,
            Poll::Ready(_) => inbox.ended = true,
        }
        true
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
                        (self.activity.has_heard, self.is_flushed) = (true, false);
                    }
                    Poll::Ready(_) => self.is_closed = true,
                }
            } else if !output.is_empty() {
                self.writing.clear();
                self.writing.shrink_to(KEPT_BYTES);
                self.written = 0;
                std::mem::swap(&mut self.writing, output);
            } else {
                self.is_flushed = self.is_flushed || stream.poll_flush(cx).is_ready();
                break;
            }
        }
        if self.is_closed {
            output.clear();
        }
        had_output && output.is_empty()
    }

    /// Whether the socket has taken all that [`Self::write`] has.
    pub fn is_written(&self) -> bool {
        self.is_closed || (self.written == self.writing.len() && self.is_flushed)
    }

    /// Tells the peer that no more comes, once all is written. Says whether that is done.
    pub fn close(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.is_closed && self.written == self.writing.len() {
            self.is_closed = Pin::new(&mut self.socket).poll_shutdown(cx).is_ready();
        }
        self.is_closed
    }
}
