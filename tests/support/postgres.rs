//! This file runs a real PostgreSQL server, with its own port and folder.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::host::{free_port, scratch_dir};
use super::process::{Process, output_of};
use super::wait::TEST_TIMEOUT;

/// The server runs under this user id, because PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    pub host: String,
    pub port: u16,
    launcher: Vec<String>,
    server: Option<Process>,
    dir: TempDir,
}

/// A `Database` belongs to one test, and starts empty.
#[derive(Clone)]
pub struct Database {
    pub name: String,
    host: String,
    pub port: u16,
}

impl Postgres {
    /// Returns the server that is shared by all tests that keep to their own database.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Postgres> = OnceCell::const_new();
        let config = "max_connections = 300\nshared_buffers = 32MB";
        SHARED.get_or_init(|| Self::start(config)).await
    }

    /// Starts a server, with `config` added to `postgresql.conf`.
    pub async fn start(config: &str) -> Self {
        let mut postgres = Self::stopped(config).await;
        postgres.restart().await;
        postgres
    }

    /// Returns a server that has its port and its data, but boots only at `restart`.
    pub async fn stopped(config: &str) -> Self {
        let postgres = Self::empty();
        let options = [
            "--auth=trust",
            "--username=xdelay",
            "--no-sync",
            "--no-locale",
        ];
        postgres.run("initdb", &options).await;
        postgres.configure(config);
        postgres
    }

    /// Returns a standby that follows this server. The standby runs once `restart` is called.
    pub async fn standby(&self) -> Self {
        let standby = Self::empty();
        let data = format!("--pgdata={}", standby.data().display());
        let source = format!("--dbname={}", self.database("postgres").url());
        let options = [&data, &source, "--checkpoint=fast", "--no-sync", "-R"];
        standby.run("pg_basebackup", &options).await;
        standby.configure("");
        standby
    }

    pub async fn create(&self) -> Database {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let create = format!("CREATE DATABASE {name}");
        self.database("postgres").sql(&create).await;
        self.database(&name)
    }

    pub fn database(&self, name: &str) -> Database {
        Database {
            name: name.into(),
            host: self.host.clone(),
            port: self.port,
        }
    }

    /// From its next boot, the server runs under `launcher`, in a network where it has this
    /// address.
    pub fn move_to(&mut self, host: &str, port: u16, launcher: Vec<String>) {
        (self.host, self.port, self.launcher) = (host.into(), port, launcher);
        self.configure("");
    }

    /// Adds lines to `postgresql.conf`, for the next boot.
    pub fn configure(&self, lines: &str) {
        let path = self.data().join("postgresql.conf");
        let before = fs::read_to_string(&path).unwrap();
        let Self { host, port, .. } = self;
        // A killed server leaves its shared memory behind, so that has to be in its folder.
        let own = "unix_socket_directories = ''\ndynamic_shared_memory_type = mmap";
        let place = format!("listen_addresses = '{host}'\nport = {port}");
        fs::write(path, format!("{before}\n{own}\n{place}\n{lines}\n")).unwrap();
    }

    /// Puts a file in the data folder, where only the server can read it.
    pub fn give(&self, name: &str, content: &str) -> PathBuf {
        let path = self.data().join(name);
        fs::write(&path, content).unwrap();
        let owner = self.data().metadata().unwrap().uid();
        chown(&path, Some(owner), None).unwrap();
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
        fs::set_permissions(&path, private).unwrap();
        path
    }

    /// Ends every process at once, with no checkpoint. SIGKILL would leave the children running.
    pub async fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.signal(Signal::QUIT);
            server.exited().await;
        }
    }

    /// Crashes the server if it runs, then boots it on the same port and data.
    pub async fn restart(&mut self) {
        self.crash().await;
        let log = self.dir.path().join("postgres.log");
        let mut server = Process::spawn(&mut self.command(&self.launcher, "postgres"), &log);
        let started = Instant::now();
        let mut ready = tokio::process::Command::new(program("pg_isready"));
        ready.args(["--quiet", "--dbname", &self.database("postgres").url()]);
        while !ready.status().await.unwrap().success() {
            assert_eq!(server.status(), None, "PostgreSQL ended during its boot");
            assert!(started.elapsed() < TEST_TIMEOUT, "PostgreSQL does not boot");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.server = Some(server);
    }

    pub async fn promote(&self) {
        self.run("pg_ctl", &["promote", "--wait"]).await;
    }

    pub fn process(&self) -> &Process {
        self.server.as_ref().expect("PostgreSQL is down")
    }

    pub fn data(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    fn empty() -> Self {
        let dir = scratch_dir();
        if geteuid().is_root() {
            chown(dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self {
            host: "127.0.0.1".into(),
            port: free_port(),
            launcher: Vec::new(),
            server: None,
            dir,
        }
    }

    async fn run(&self, name: &str, args: &[&str]) {
        output_of(tokio::process::Command::from(self.command(&[], name)).args(args)).await;
    }

    fn command(&self, launcher: &[String], name: &str) -> Command {
        let mut command = Command::new(program(name));
        if let [first, rest @ ..] = launcher {
            // The launcher needs root itself.
            command = Command::new(first);
            let user = [format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")];
            command.args(rest).arg("setpriv").args(user);
            command.arg("--clear-groups").arg(program(name));
        } else if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.dir).env("PGDATA", self.data());
        command.env("HOME", self.dir.path());
        command
    }
}

impl Database {
    /// Creates a database on the shared server.
    pub async fn new() -> Self {
        Postgres::shared().await.create().await
    }

    pub fn url(&self) -> String {
        let Self { host, port, name } = self;
        format!("postgres://xdelay@{host}:{port}/{name}")
    }

    /// Returns the same database, reached through another port.
    pub fn via(&self, port: u16) -> Self {
        Self {
            port,
            ..self.clone()
        }
    }

    /// Runs the statements, and returns the rows as `psql` prints them, with `|` between columns.
    pub async fn sql(&self, statements: &str) -> String {
        let mut psql = tokio::process::Command::new(program("psql"));
        psql.args(["-XAtq", &self.url(), "-c", statements]);
        output_of(&mut psql).await.trim().into()
    }

    /// Returns a script that creates the same tables and rows, on any version of PostgreSQL.
    pub async fn dump(&self) -> String {
        let mut dump = tokio::process::Command::new(program("pg_dump"));
        let script = output_of(dump.args(["--no-owner", &self.url()])).await;
        let unportable = ["\\restrict", "\\unrestrict", "SET ", "--"];
        let lines = script.split_inclusive('\n');
        lines
            .filter(|line| !unportable.iter().any(|it| line.starts_with(it)))
            .collect()
    }

    pub async fn load(&self, script: &Path) {
        let mut psql = tokio::process::Command::new(program("psql"));
        psql.args(["-Xq1", "--set=ON_ERROR_STOP=1", &self.url(), "-f"]);
        output_of(psql.arg(script)).await;
    }
}

/// Finds a program in the folder that `XDELAY_TEST_POSTGRES` names, or else in the newest of
/// Debian's packages.
fn program(name: &str) -> PathBuf {
    let debian = (14..40).rev().map(|it| format!("/usr/lib/postgresql/{it}"));
    let mut folders = std::env::var("XDELAY_TEST_POSTGRES")
        .into_iter()
        .chain(debian);
    let folder = folders.find(|it| Path::new(it).join("bin/postgres").exists());
    let folder = folder.expect("no PostgreSQL: run scripts/test once, or set XDELAY_TEST_POSTGRES");
    Path::new(&folder).join("bin").join(name)
}
