//! This file starts child processes that cannot outlive the test process.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::wait::{eventually, within};

/// An `AtExit` is a shell command that runs when this process ends, even by SIGKILL. Dropping it
/// cancels the command.
pub struct AtExit(Child);

impl AtExit {
    /// The shell blocks on a pipe whose other end only this process holds.
    pub fn run(script: &str, argument: impl AsRef<OsStr>) -> Self {
        let shell = Command::new("sh")
            .args(["-c", &format!("read -r _; {script}"), "sh"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Self(shell.unwrap())
    }
}

impl Drop for AtExit {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A `Process` is a server with its children. Their output goes to a file that a failing test
/// prints.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// The reaper is removed once the child has been reaped, because another process may then get
    /// its id.
    reaper: Option<AtExit>,
}

impl Process {
    /// Appends to `log`, so that one file covers restarts.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let output = File::options().create(true).append(true).open(log).unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let reaper = AtExit::run(r#"kill -s KILL -- "-$1""#, child.id().to_string());
        Self {
            child,
            log: log.to_owned(),
            reaper: Some(reaper),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        assert!(self.reaper.is_some(), "the process has ended");
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Kills the process and its children with SIGKILL.
    pub fn kill(&mut self) {
        if let Some(_reaper) = self.reaper.take() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap();
        if status.is_some() {
            self.reaper = None;
        }
        status
    }

    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the process to end", async || self.status().is_some()).await;
        self.status().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- end of {}\n{tail}", self.log.display());
        }
    }
}

/// Runs a command that must succeed, and returns what it printed.
pub async fn output_of(command: &mut tokio::process::Command) -> String {
    let what = format!("{:?}", command.as_std().get_program());
    let output = within(&what, command.kill_on_drop(true).output()).await;
    let output = output.unwrap_or_else(|error| panic!("cannot run {what}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{what}: {}\n{stdout}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    stdout
}
