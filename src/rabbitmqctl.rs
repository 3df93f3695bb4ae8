//! Runs an Erlang expression through `rabbitmqctl eval`, and returns the answer that it prints.

use std::io::Write;
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use base64::prelude::*;

/// An expression prints its answer in base64, on a line that starts like this.
const REPLY_PREFIX: &str = "xdelay-answer:";
/// This makes `erl` evaluate its standard input, as `rabbitmqctl eval` does.
const EVALUATE_INPUT: &str =
    "{ok, Parsed, _} = io:parse_erl_exprs(''), erl_eval:exprs(Parsed, []), halt().";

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

impl Rabbitmqctl {
    /// Returns the `erl` on the `PATH`, if there is one, for an expression that needs no broker.
    pub fn local_erlang() -> Option<Self> {
        let arguments = ["-noshell", "-env", "ERL_CRASH_DUMP_SECONDS", "0", "-eval"];
        let arguments = arguments.into_iter().chain([EVALUATE_INPUT, "-extra"]);
        let path = std::env::var_os("PATH")?;
        let is_there = std::env::split_paths(&path).any(|folder| folder.join("erl").is_file());
        is_there.then(|| Self {
            program: "erl".into(),
            arguments: arguments.map(String::from).collect(),
        })
    }

    pub fn run(&self, expression: &str) -> Result<Vec<u8>> {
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
        BASE64_STANDARD
            .decode(answer.trim())
            .context("rabbitmqctl's answer is cut short")
    }
}
