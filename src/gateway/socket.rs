//! A stream that reads a torrent of deliveries once a millisecond.
//!
//! The broker writes about three small deliveries at a time, and each write wakes a thread here,
//! at the cost of both ends. Not reading would not prevent that, so between its reads the socket
//! rests outside the runtime. TLS hides its socket, and never rests.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::either::Either;

use crate::broker::Stream;

/// Timers round this up to the next millisecond.
const REST: Duration = Duration::from_micros(1);
/// The rate is judged over at least this many deliveries. In a torrent they are this close.
const SAMPLE: u32 = 16;
const GAP: Duration = Duration::from_micros(60);

pub struct Socket {
    state: State,
    deliveries: u32,
    since: Instant,
}

enum State {
    Awake(Stream),
    Resting(BoxFuture<'static, io::Result<TcpStream>>),
    Lost,
}

impl Socket {
    pub fn new(stream: Stream) -> Self {
        Self {
            state: State::Awake(stream),
            deliveries: 0,
            since: Instant::now(),
        }
    }

    /// Counts deliveries that could have waited for a millisecond, and their acks too.
    pub fn count_unhurried(&mut self, deliveries: u32) {
        self.deliveries = self.deliveries.saturating_add(deliveries);
    }

    /// Polls the stream, once it is awake.
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let state = &mut self.state;
        if let State::Resting(rest) = state {
            let socket = ready!(rest.poll_unpin(cx)).map(Either::Left);
            *state = socket.map_or(State::Lost, State::Awake);
        }
        match state {
            State::Awake(stream) => poll(Pin::new(stream), cx),
            _ => Poll::Ready(Err(io::ErrorKind::NotConnected.into())),
        }
    }

    /// Says whether it has begun to rest.
    fn rest_if_torrent(&mut self) -> bool {
        if self.deliveries < SAMPLE {
            return false;
        }
        let since = std::mem::replace(&mut self.since, Instant::now());
        let is_torrent = self.since - since <= GAP * std::mem::take(&mut self.deliveries);
        self.state = match std::mem::replace(&mut self.state, State::Lost) {
            State::Awake(Either::Left(socket)) if is_torrent => {
                let socket = socket.into_std();
                let rest = tokio::time::sleep(REST).map(|()| TcpStream::from_std(socket?));
                State::Resting(rest.boxed())
            }
            state => state,
        };
        matches!(self.state, State::Resting(_))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let read = self.poll(cx, |stream, cx| stream.poll_read(cx, buffer));
            if read.is_ready() || !self.rest_if_torrent() {
                return read;
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, AsyncWrite::poll_shutdown)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn only_a_torrent_brings_a_rest_and_nothing_that_comes_during_one_is_missed() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap());
        let mut socket = Socket::new(Either::Left(near.await.unwrap()));
        let (mut far, _) = listener.accept().await.unwrap();
        let rests_after = |socket: &mut Socket, deliveries| {
            socket.since -= GAP * 2 * SAMPLE;
            socket.count_unhurried(deliveries);
            socket.rest_if_torrent()
        };
        assert!(!rests_after(&mut socket, SAMPLE));

        assert!(rests_after(&mut socket, u32::MAX));
        far.write_u8(1).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), 1);

        assert!(rests_after(&mut socket, u32::MAX));
        socket.write_u8(2).await.unwrap();
        assert_eq!(far.read_u8().await.unwrap(), 2);

        assert!(rests_after(&mut socket, u32::MAX));
        drop(far);
        assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    }
}
