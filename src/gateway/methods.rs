//! This file gives the method codec the path by which the gateway imports it.

pub use crate::amqp::methods::*;
