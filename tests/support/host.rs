//! This file gives tests what they need from the machine: ports, folders and installed programs.

use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::LazyLock;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::process::Command;

use super::process::AtExit;

/// These ports are below the kernel's ephemeral range, so that no outgoing connection takes a port
/// while its server is down for a restart.
const PORTS: Range<u16> = 16_000..25_600;
const BLOCK: u16 = 100;

/// Returns a loopback port that no other test, in this process or another, is given.
pub fn free_port() -> u16 {
    static CLAIMED: Mutex<(Range<u16>, Vec<File>)> = Mutex::new((0..0, Vec::new()));
    let (unused, locks) = &mut *CLAIMED.lock();
    loop {
        if let Some(port) = unused.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()) {
            return port;
        }
        let (first, lock) = claim_block();
        *unused = first..first + BLOCK;
        locks.push(lock);
    }
}

fn claim_block() -> (u16, File) {
    let folder = cache().join("ports");
    fs::create_dir_all(&folder).unwrap();
    PORTS
        .step_by(BLOCK.into())
        .map(|first| (first, File::create(folder.join(first.to_string())).unwrap()))
        .find(|(_, file)| file.try_lock().is_ok())
        .expect("every block of test ports is taken")
}

/// Returns a folder that is removed when it is dropped, or else when the process ends.
pub fn scratch_dir() -> TempDir {
    static ROOT: LazyLock<(PathBuf, AtExit)> = LazyLock::new(|| {
        let root = TempDir::with_prefix("xdelay-test-").unwrap().keep();
        // The pause lets the processes that write there die first.
        let removal = AtExit::run(r#"sleep 1; rm -rf "$1""#, &root);
        (root, removal)
    });
    TempDir::new_in(&ROOT.0).unwrap()
}

/// Returns a command for the Python that has the AMQP client libraries installed.
pub fn python() -> Command {
    let mut command = Command::new(installed("XDELAY_TEST_VENV", "venv").join("bin/python"));
    command.kill_on_drop(true);
    command
}

/// Returns the folder that the environment variable names, or else the one that `scripts/test`
/// installs into.
pub fn installed(variable: &str, default: &str) -> PathBuf {
    let folder = std::env::var_os(variable).map_or_else(|| cache().join(default), PathBuf::from);
    assert!(
        folder.is_dir(),
        "{} is missing: run scripts/test once, or set {variable}",
        folder.display()
    );
    folder
}

fn cache() -> PathBuf {
    std::env::home_dir().unwrap().join(".cache/xdelay")
}
