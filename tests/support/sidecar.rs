//! This file runs the real `xdelay run` as a child process.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::host::{free_port, scratch_dir};
use super::http::{Response, request};
use super::metrics::Metrics;
use super::postgres::Database;
use super::process::Process;
use super::vhost::Vhost;
use super::wait::eventually;

const POSTGRES_URL: &str = "XDELAY_POSTGRES_URL";

/// Returns a command for the binary under test, which is `XDELAY_TEST_BINARY` or else this build's.
/// The command does not inherit the developer's own `XDELAY_*` variables.
pub fn xdelay() -> tokio::process::Command {
    xdelay_under(&[])
}

fn xdelay_under(launcher: &[OsString]) -> tokio::process::Command {
    let binary = std::env::var_os("XDELAY_TEST_BINARY")
        .or(option_env!("CARGO_BIN_EXE_xdelay").map(Into::into))
        .expect("XDELAY_TEST_BINARY is not set");
    let words = [launcher, &[binary]].concat();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"XDELAY_") {
            command.env_remove(name);
        }
    }
    let mut command = tokio::process::Command::from(command);
    command.kill_on_drop(true);
    command
}

/// With `XDELAY_TEST_STORE=postgres`, each sidecar gets a database in place of its folder's store.
fn chosen_database() -> Option<(OsString, OsString)> {
    let store = std::env::var("XDELAY_TEST_STORE").ok()?;
    assert_eq!(store, "postgres", "XDELAY_TEST_STORE");
    let create = || Runtime::new().unwrap().block_on(Database::new()).url();
    let url = std::thread::spawn(create).join().unwrap();
    Some((POSTGRES_URL.into(), url.into()))
}

pub struct Sidecar {
    pub process: Process,
    /// `respawn` and `restart` use this setup, and a test may change it in between.
    pub setup: SidecarSetup,
}

pub struct SidecarSetup {
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub data_dir: PathBuf,
    pub http_host: String,
    pub http_port: u16,
    launcher: Vec<OsString>,
    scratch: TempDir,
}

impl SidecarSetup {
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        self.args.extend(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// Runs the sidecar under another program, such as a tracer.
    pub fn under(mut self, launcher: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.launcher = launcher.into_iter().map(Into::into).collect();
        self
    }

    pub fn data_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.data_dir = folder.into();
        self.local()
    }

    /// Keeps the store in the data folder, whatever `XDELAY_TEST_STORE` says.
    pub fn local(mut self) -> Self {
        self.env.retain(|(name, _)| name != POSTGRES_URL);
        self
    }

    /// Starts the sidecar, and waits until it is ready.
    pub async fn start(self) -> Sidecar {
        let mut sidecar = self.spawn();
        sidecar.ready().await;
        sidecar
    }

    /// Starts the sidecar without waiting for it.
    pub fn spawn(self) -> Sidecar {
        Sidecar {
            process: self.process(),
            setup: self,
        }
    }

    fn process(&self) -> Process {
        let mut command = xdelay_under(&self.launcher).into_std();
        command
            .args(["run", "--http-listen"])
            .arg(format!("{}:{}", self.http_host, self.http_port))
            .arg("--data-dir")
            .arg(&self.data_dir)
            .args(&self.args)
            .envs(self.env.iter().cloned());
        Process::spawn(&mut command, &self.scratch.path().join("sidecar.log"))
    }
}

impl Sidecar {
    pub fn on(vhost: &Vhost) -> SidecarSetup {
        Self::at(&vhost.url())
    }

    pub fn at(amqp_url: &str) -> SidecarSetup {
        Self::setup().args(["--amqp-url", amqp_url])
    }

    /// Returns a setup that names no broker yet, so the test must name one.
    pub fn setup() -> SidecarSetup {
        let scratch = scratch_dir();
        SidecarSetup {
            args: Vec::new(),
            env: Vec::from_iter(chosen_database()),
            data_dir: scratch.path().join("data"),
            http_host: "127.0.0.1".into(),
            http_port: free_port(),
            launcher: Vec::new(),
            scratch,
        }
    }

    /// Kills the sidecar with SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Sends SIGTERM, and waits for the sidecar to exit.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.process.exited().await
    }

    /// Kills the sidecar if it runs, and starts it again on the same data and ports.
    pub fn respawn(&mut self) {
        self.kill();
        self.process = self.setup.process();
    }

    /// Calls `respawn`, and waits until the sidecar is ready.
    pub async fn restart(&mut self) {
        self.respawn();
        self.ready().await;
    }

    pub async fn ready(&mut self) {
        self.await_readiness(200).await;
    }

    /// Waits for `/readyz` to answer 503, and returns its reason.
    pub async fn unready(&mut self) -> String {
        self.await_readiness(503).await
    }

    async fn await_readiness(&mut self, status: u16) -> String {
        let url = self.url("/readyz");
        let mut body = None;
        eventually(&format!("/readyz to answer {status}"), async || {
            assert_eq!(self.process.status(), None, "the sidecar has ended");
            let response = request("GET", &url, None, None).await.ok();
            body = response.filter(|r| r.status == status).map(|r| r.body);
            body.is_some()
        })
        .await;
        body.unwrap()
    }

    pub fn url(&self, path: &str) -> String {
        format!(
            "http://{}:{}{path}",
            self.setup.http_host, self.setup.http_port
        )
    }

    /// Makes a GET request without a token.
    pub async fn get(&self, path: &str) -> Response {
        request("GET", &self.url(path), None, None).await.unwrap()
    }

    pub async fn metrics(&self) -> Metrics {
        let response = self.get("/metrics").await;
        assert_eq!(response.status, 200, "{response:?}");
        Metrics(response.body)
    }

    /// Scrapes the metrics, and returns `Metrics::sum` for the selector.
    pub async fn metric(&self, selector: &str) -> f64 {
        self.metrics().await.sum(selector)
    }

    pub async fn await_metric(&self, selector: &str, value: usize) {
        let what = format!("{selector} to be {value}");
        eventually(&what, async || self.metric(selector).await == value as f64).await;
    }

    /// Returns the sidecar's standard output and error, over all restarts.
    pub fn logs(&self) -> String {
        self.process.log()
    }

    pub async fn await_log(&self, needle: &str) {
        let what = format!("{needle:?} in the log");
        eventually(&what, async || self.logs().contains(needle)).await;
    }
}
