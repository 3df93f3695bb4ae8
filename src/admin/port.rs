//! Serving the HTTP port's connections, within limits: they share the process's file descriptors
//! with the store and the gateway.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::sync::Semaphore;
use tracing::Instrument;

use super::access::Token;
use super::{api, page, probes};
use crate::context::Context;
use crate::priority::Priority;

const CONNECTIONS_MAX: usize = 512;
/// A connection that brings no request for this long gives up its place.
const IDLE: Duration = Duration::from_secs(30);
const BUSY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n\
    the HTTP port has its limit of 512 connections\n";

/// Serves until the process ends, on threads of its own: an export or an import keeps them busy.
pub fn serve(context: Arc<Context>, token: Token, listener: TcpListener) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("admin")
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener.into_std()?)?
    };
    let run = move || {
        Priority::Bulk.adopt();
        runtime.block_on(accept(context, token, listener));
    };
    thread::Builder::new()
        .name("admin".into())
        .spawn(run)
        .map(drop)
}

async fn accept(context: Arc<Context>, token: Token, mut listener: TcpListener) {
    let routes = (probes::routes().merge(api::routes(token.clone())))
        .with_state(context.clone())
        .merge(page::routes(context, token));
    let seats = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    loop {
        let (mut socket, caller) = Listener::accept(&mut listener).await;
        match seats.clone().try_acquire_owned() {
            Ok(seat) => {
                let serving = converse(routes.clone(), socket, caller);
                tokio::spawn(async move { (serving.await, seat) });
            }
            Err(_) => drop(socket.write_all(BUSY).await),
        }
    }
}

async fn converse(routes: Router, socket: TcpStream, caller: SocketAddr) {
    let _ = socket.set_nodelay(true);
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes));
    // The span puts the caller's address on the log line of whatever it does.
    let _ = (connection.instrument(tracing::info_span!("admin", %caller))).await;
}
