//! This file has a loopback TCP proxy that breaks connections on request.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::host::free_port;

/// A `Proxy` runs on the test's runtime until it is dropped.
pub struct Proxy {
    pub port: u16,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    /// Every open connection ends when this count changes.
    cuts: u64,
    refusing: bool,
    tearing: bool,
    requests_held: bool,
    replies_held: bool,
}

impl Proxy {
    pub async fn to(upstream_port: u16) -> Self {
        Self::on("127.0.0.1", upstream_port).await
    }

    /// Listens on `host`, for clients in a network that the test has made.
    pub async fn on(host: &str, upstream_port: u16) -> Self {
        let port = free_port();
        let listener = TcpListener::bind((host, port)).await.unwrap();
        let (state, watched) = watch::channel(State::default());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                if watched.has_changed().is_err() {
                    break;
                }
                tokio::spawn(serve(client, upstream_port, watched.clone()));
            }
        });
        Self { port, state }
    }

    /// Closes the open connections, and loses what they held back. New ones work.
    pub fn cut(&self) {
        self.change(true, State::default());
    }

    /// Closes the open connections, and each new one at once.
    pub fn refuse(&self) {
        let refusing = State {
            refusing: true,
            ..State::default()
        };
        self.change(true, refusing);
    }

    /// Each connection passes a part of the next bytes that it gets, and closes.
    pub fn tear(&self) {
        self.state.send_modify(|state| state.tearing = true);
    }

    /// Keeps connections open, new ones too, and passes nothing either way.
    pub fn black_hole(&self) {
        self.state.send_modify(|state| {
            state.requests_held = true;
            state.replies_held = true;
        });
    }

    /// Passes what clients send, but nothing back: publishes arrive and confirms do not.
    pub fn hold_replies(&self) {
        self.state.send_modify(|state| state.replies_held = true);
    }

    /// Passes what comes back, but nothing that clients send: deliveries arrive and acks do not.
    pub fn hold_requests(&self) {
        self.state.send_modify(|state| state.requests_held = true);
    }

    /// Passes everything again, starting with what was held back.
    pub fn restore(&self) {
        self.change(false, State::default());
    }

    fn change(&self, cut: bool, to: State) {
        self.state.send_modify(|state| {
            let cuts = state.cuts + u64::from(cut);
            *state = State { cuts, ..to };
        });
    }
}

async fn serve(mut client: TcpStream, upstream_port: u16, mut state: watch::Receiver<State>) {
    let State { cuts, refusing, .. } = *state.borrow();
    if refusing {
        return;
    }
    let Ok(mut upstream) = TcpStream::connect(("127.0.0.1", upstream_port)).await else {
        return;
    };
    let _ = (client.set_nodelay(true), upstream.set_nodelay(true));
    let (from_client, to_client) = client.split();
    let (from_upstream, to_upstream) = upstream.split();
    let requests = pump(from_client, to_upstream, state.clone(), |s| s.requests_held);
    let replies = pump(from_upstream, to_client, state.clone(), |s| s.replies_held);
    tokio::select! {
        biased;
        _ = state.wait_for(|state| state.cuts != cuts) => {}
        _ = requests => {}
        _ = replies => {}
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut state: watch::Receiver<State>,
    held: fn(&State) -> bool,
) -> Option<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let read = from.read(&mut buffer).await.unwrap_or(0);
        // The end of the stream is held back like any byte.
        state.wait_for(|state| !held(state)).await.ok()?;
        if read == 0 {
            return None;
        }
        if state.borrow().tearing {
            let _ = to.write_all(&buffer[..fastrand::usize(..read)]).await;
            return None;
        }
        to.write_all(&buffer[..read]).await.ok()?;
    }
}
