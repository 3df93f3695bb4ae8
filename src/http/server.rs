//! Listens on the HTTP port, on a thread of its own, and puts the routes together.

use std::sync::Arc;
use std::{io, thread};

use axum::serve::Listener;
use tokio::net::TcpListener;
use tokio::runtime;

use super::auth::Auth;
use super::connection::{ConnectionLimits, HttpConnection};
use super::token::Token;
use super::{api, health, metrics, page};
use crate::context::Context;
use crate::thread_priority::Priority;

/// Serves the port until the process ends. The port has its own threads at a low priority, since an
/// export or an import would otherwise delay releases.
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
        Priority::Bulk.apply_to_this_thread();
        runtime.block_on(accept(context, token, listener));
    };
    thread::Builder::new()
        .name("admin".into())
        .spawn(run)
        .map(drop)
}

async fn accept(context: Arc<Context>, token: Token, mut listener: TcpListener) {
    let auth = Arc::new(Auth::new(context.clone(), token));
    let routes = health::routes(context.clone())
        .merge(metrics::routes(context))
        .merge(api::routes(auth.clone()))
        .merge(page::routes(auth));
    let limits = ConnectionLimits::default();
    loop {
        let (socket, address) = Listener::accept(&mut listener).await;
        let connection = HttpConnection::new(address, limits.clone());
        tokio::spawn(connection.serve(routes.clone(), socket));
        // The new connection gets to read its request before a burst of others can evict it.
        tokio::task::yield_now().await;
    }
}
