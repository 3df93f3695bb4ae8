//! This file reads and writes the methods that log a connection in and agree on its limits.

use super::encoding::OwnedMethod;
use super::id::{self, MethodId};
use crate::amqp::primitives::{Malformed, Reader};

/// These are the fields of `connection.start`, with which a server greets a client.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionStart<'a> {
    /// This field has the major and the minor number of the protocol's version.
    pub version: [u8; 2],
    /// The properties are an encoded table.
    pub server_properties: &'a [u8],
    /// Spaces separate the names of the SASL mechanisms.
    pub mechanisms: &'a [u8],
    pub locales: &'a [u8],
}

impl<'a> ConnectionStart<'a> {
    pub fn parse(mut fields: Reader<'a>) -> Result<Self, Malformed> {
        Ok(Self {
            version: fields.array()?,
            server_properties: fields.long_string()?,
            mechanisms: fields.long_string()?,
            locales: fields.long_string()?,
        })
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        OwnedMethod::new(id::CONNECTION_START)
            .number(self.version)
            .long_string(self.server_properties)
            .long_string(self.mechanisms)
            .long_string(self.locales)
            .put(out, 0);
    }
}

/// These are the fields of `connection.tune` and of `connection.tune-ok`. Zero means no limit, or
/// no heartbeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    pub channel_max: u16,
    pub frame_max: u32,
    pub heartbeat: u16,
}

impl Tuning {
    pub fn parse(mut fields: Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            channel_max: fields.u16()?,
            frame_max: fields.u32()?,
            heartbeat: fields.u16()?,
        })
    }

    /// `id` says whether the method is a `tune` or a `tune-ok`.
    pub fn put(self, out: &mut Vec<u8>, id: MethodId) {
        OwnedMethod::new(id)
            .number(self.channel_max.to_be_bytes())
            .number(self.frame_max.to_be_bytes())
            .number(self.heartbeat.to_be_bytes())
            .put(out, 0);
    }
}

/// Logs in with `connection.start-ok`. `client_properties` is an encoded [`super::table`].
pub fn start_ok(client_properties: &[u8], mechanism: &str, response: &[u8]) -> OwnedMethod {
    OwnedMethod::new(id::CONNECTION_START_OK)
        .long_string(client_properties)
        .short_string(mechanism)
        .long_string(response)
        .short_string("en_US")
}

pub fn open_vhost(vhost: &str) -> OwnedMethod {
    OwnedMethod::new(id::CONNECTION_OPEN)
        .short_string(vhost)
        .short_string("")
        .bits([])
}

pub fn update_secret(secret: &str, reason: &str) -> OwnedMethod {
    OwnedMethod::new(id::UPDATE_SECRET)
        .long_string(secret)
        .short_string(reason)
}
