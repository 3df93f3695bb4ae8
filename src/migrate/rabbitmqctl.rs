//! Calls the modules in `erlang/` on a broker, through `rabbitmqctl eval`.
//!
//! Requests and replies both travel as JSON in base64, so no name is ever read as Erlang, and no
//! terminal, locale or wrapper command can alter a name.

use std::io::Write;
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(super) const PLUGIN: Module = Module(include_str!("erlang/plugin.erl"));
pub(super) const TOPOLOGY: Module = Module(include_str!("erlang/topology.erl"));
const CALLER: &str = include_str!("erlang/call.eval");
const REPLY_PREFIX: &str = "xdelay-answer:";

/// This command line runs the `rabbitmqctl` of one broker node, and must pass standard input on to
/// it.
#[derive(Clone, Debug)]
pub struct Rabbitmqctl {
    program: String,
    arguments: Vec<String>,
}

impl FromStr for Rabbitmqctl {
    type Err = &'static str;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        let mut words = shlex::split(line)
            .ok_or("a quote is not closed")?
            .into_iter();
        Ok(Self {
            program: words.next().ok_or("the command is empty")?,
            arguments: words.collect(),
        })
    }
}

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
        let mut child = Command::new(&self.program)
            .args(&self.arguments)
            .arg("eval")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| {
                format!(
                    "cannot run {:?}; say how to reach the broker's rabbitmqctl, as in \
                     --rabbitmqctl 'docker exec -i rabbit rabbitmqctl'",
                    self.program
                )
            })?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            // A failed write is ignored, because a command that stops reading says why in its own
            // output.
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(expression.as_bytes())));
            child.wait_with_output()
        })?;

        let stdout = String::from_utf8_lossy(&output.stdout);
        let Some(answer) = stdout
            .lines()
            .find_map(|line| line.strip_prefix(REPLY_PREFIX))
        else {
            let said = format!("{}{stdout}", String::from_utf8_lossy(&output.stderr));
            bail!(
                "rabbitmqctl gave no answer ({}). It must get standard input, which for docker and \
                 kubectl takes `exec -i`. It said:\n{:.2000}",
                output.status,
                said.trim()
            );
        };
        let json = BASE64_STANDARD
            .decode(answer.trim())
            .context("rabbitmqctl's answer is cut short")?;
        match serde_json::from_slice(&json).context("cannot read rabbitmqctl's answer")? {
            Reply::Ok(value) => Ok(value),
            Reply::Error(error) => Err(anyhow!(error)),
        }
    }
}
