//! Compiles the shim's sources, which are part of this program, into a plugin archive.

use anyhow::Result;
use base64::prelude::*;
use itertools::Itertools;

use crate::rabbitmqctl::Rabbitmqctl;

pub const PLUGIN_NAME: &str = "xdelay_shim";
pub const FILE_NAME: &str = concat!("xdelay_shim-", env!("CARGO_PKG_VERSION"), ".ez");

const SOURCES: [&str; 8] = [
    include_str!("erlang/xdelay_shim.erl"),
    include_str!("erlang/xdelay_shim_channel.erl"),
    include_str!("erlang/xdelay_shim_dead_letters.erl"),
    include_str!("erlang/xdelay_shim_exchange.erl"),
    include_str!("erlang/xdelay_shim_notes.erl"),
    include_str!("erlang/xdelay_shim_poll.erl"),
    include_str!("erlang/xdelay_shim_queues.erl"),
    include_str!("erlang/xdelay_shim_topics.erl"),
];

/// Returns the content of [`FILE_NAME`], as compiled by the Erlang that `erlang` runs.
pub fn build(erlang: &Rabbitmqctl) -> Result<Vec<u8>> {
    let binary = |text: &&str| format!("base64:decode(\"{}\")", BASE64_STANDARD.encode(text));
    erlang.run(&format!(
        "Request = #{{<<\"version\">> => {}, <<\"sources\">> => [{}]}},\n{}",
        binary(&env!("CARGO_PKG_VERSION")),
        SOURCES.iter().map(binary).join(","),
        include_str!("package.eval"),
    ))
}
