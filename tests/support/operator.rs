//! This file reaches a sidecar as its operator does: through the HTTP API and the command line.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::host::python;
use super::http::{Response, request};
use super::process::output_of;
use super::sidecar::{Sidecar, xdelay};
use super::wait::within;

/// A `CommandOutput` says whether a command succeeded, and what it printed.
#[derive(Debug)]
pub struct CommandOutput {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub async fn of(mut command: Command, input: impl AsRef<[u8]>) -> Self {
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let write = async move { stdin.write_all(input.as_ref()).await };
        let both = async { tokio::join!(write, child.wait_with_output()).1 };
        let output = within("a command", both).await.unwrap();
        Self {
            succeeded: output.status.success(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Sidecar {
    /// Returns the admin token that the sidecar created at its first start.
    pub fn token(&self) -> String {
        let text = std::fs::read_to_string(self.setup.data_dir.join("admin-token"));
        text.unwrap().trim().into()
    }

    /// Calls the API with the token. `call` is the part of the path after `/api/v1/`.
    pub async fn api(&self, method: &str, call: &str, json: Option<Value>) -> Response {
        let url = self.url(&format!("/api/v1/{call}"));
        let authorization = format!("Bearer {}", self.token());
        let response = request(method, &url, Some(&authorization), json);
        response.await.unwrap()
    }

    pub async fn set_policy(&self, name: &str, policy: Value) {
        let response = self
            .api("PUT", &format!("policies/{name}"), Some(policy))
            .await;
        assert_eq!(response.status, 200, "{response:?}");
    }

    /// Returns the first page of pending messages for a query such as `id=a`.
    pub async fn pending(&self, query: &str) -> Vec<Value> {
        let response = self.api("GET", &format!("messages?{query}"), None).await;
        assert_eq!(response.status, 200, "{response:?}");
        response.json()["messages"].as_array().unwrap().clone()
    }

    /// Returns an `xdelay` command that is told only where the data folder is.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = xdelay();
        command.args(args);
        command.env("XDELAY_DATA_DIR", &self.setup.data_dir);
        command
    }

    /// Runs a command that has to succeed, and returns what it printed.
    pub async fn ask(&self, args: &[&str]) -> String {
        output_of(&mut self.command(args)).await
    }

    pub async fn ask_json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ask(&[args, &["--json"]].concat()).await).unwrap()
    }

    /// Runs a command with `input` on its standard input.
    pub async fn attempt(&self, args: &[&str], input: impl AsRef<[u8]>) -> CommandOutput {
        CommandOutput::of(self.command(args), input).await
    }

    /// Runs a command on a pseudo-terminal, and types `typed` there. All of the output is in
    /// `stdout`.
    pub async fn attempt_on_terminal(&self, args: &[&str], typed: &str) -> CommandOutput {
        const SPAWN: &str =
            "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
        let inner = self.command(args).into_std();
        let mut command = python();
        command.args(["-c", SPAWN]).arg(inner.get_program());
        command.args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        CommandOutput::of(command, typed).await
    }

    /// Runs a command that has to fail, and returns its error.
    pub async fn refusal(&self, args: &[&str]) -> String {
        let ran = self.attempt(args, "").await;
        assert!(!ran.succeeded, "{args:?}: {ran:?}");
        ran.stderr
    }
}
