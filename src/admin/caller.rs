//! Defines who calls an operation, and the handle through which every operation is called.

use std::net::SocketAddr;
use std::sync::Arc;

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
}

impl Caller {
    /// Runs `write_line` inside a span that puts the caller on the log line.
    pub fn log(&self, write_line: impl FnOnce()) {
        let via = match self.interface {
            Interface::Api => "api",
            Interface::Page => "page",
        };
        tracing::info_span!("admin", caller = %self.address, via).in_scope(write_line);
    }
}
