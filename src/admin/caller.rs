//! Defines who calls an operation, and the handle through which every operation is called.

use std::net::SocketAddr;
use std::sync::Arc;

use tracing::{Instrument, Span};

use super::error::{Error, ErrorKind, Result};
use crate::context::Context;

/// A caller is someone who acts with the admin token, which allows every operation.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub interface: Interface,
    pub address: SocketAddr,
}

/// A caller reaches the operations through one of these interfaces. The commands use the API.
#[derive(Clone, Copy, Debug)]
pub enum Interface {
    Api,
    Page,
}

/// This handle offers the operations of one sidecar to one caller.
///
/// Every operation is a method of this type, and its fields are private to `admin`. So no
/// operation runs without a caller, and a rule about what a caller may do belongs here.
#[derive(Clone)]
pub struct Admin {
    pub(super) context: Arc<Context>,
    pub(super) caller: Caller,
}

impl Admin {
    pub fn new(context: Arc<Context>, caller: Caller) -> Self {
        Self { context, caller }
    }

    /// Runs `work` in a task of its own, so that a caller who hangs up cannot stop it between a
    /// commit and the log line or the acks that have to follow.
    pub(super) async fn run_to_completion<T: Send + 'static, Work>(
        &self,
        work: impl FnOnce(Self) -> Work,
    ) -> Result<T>
    where
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        let ended = tokio::spawn(work(self.clone()).instrument(self.caller.span())).await;
        ended.map_err(|error| Error::new(ErrorKind::Unavailable, error))?
    }
}

impl Caller {
    /// Returns a span that puts the caller on each line that is logged inside it.
    pub fn span(&self) -> Span {
        let via = match self.interface {
            Interface::Api => "api",
            Interface::Page => "page",
        };
        tracing::info_span!(parent: None, "admin", caller = %self.address, via)
    }
}
