//! Calls the modules in `erlang/` on a broker, through `rabbitmqctl eval`.
//!
//! Requests and replies both travel as JSON in base64, so no name is ever read as Erlang, and no
//! terminal, locale or wrapper command can alter a name.

use anyhow::{Context, Result, anyhow};
use base64::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::rabbitmqctl::Rabbitmqctl;

pub(super) const CHANGE_OVER: Module = Module(include_str!("erlang/change_over.erl"));
pub(super) const RIGHTS: Module = Module(include_str!("erlang/rights.erl"));
pub(super) const PLUGIN: Module = Module(include_str!("erlang/plugin.erl"));
pub(super) const TOPOLOGY: Module = Module(include_str!("erlang/topology.erl"));
const CALLER: &str = include_str!("erlang/call.eval");

/// A `Module` holds the source text of an Erlang module.
pub(super) struct Module(&'static str);

impl Module {
    pub fn call(&self, function: &str, request: impl Serialize) -> Value {
        json!({"source": self.0, "function": function, "request": request})
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply<T> {
    Ok(T),
    Error(String),
}

impl Rabbitmqctl {
    /// Makes the calls in order, in one run of `rabbitmqctl`. `T` is a tuple of their replies.
    pub(super) fn eval<T: DeserializeOwned>(&self, calls: &[Value]) -> Result<T> {
        let calls = BASE64_STANDARD.encode(serde_json::to_vec(calls)?);
        let expression =
            format!("Calls = rabbit_json:decode(base64:decode(\"{calls}\")),\n{CALLER}");
        let json = self.run(&expression)?;
        match serde_json::from_slice(&json).context("cannot read rabbitmqctl's answer")? {
            Reply::Ok(value) => Ok(value),
            Reply::Error(error) => Err(anyhow!(error)),
        }
    }
}
