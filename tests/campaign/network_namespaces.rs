//! Gives each sidecar and database a host of its own, as a network namespace on a common bridge.
//!
//! This needs root. A process holds each namespace, so the whole network disappears when the test
//! ends.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

pub struct Network {
    /// The test process has this address, and the broker's proxy listens on it.
    pub address: String,
    prefix: String,
    switch: Host,
    joined: u8,
}

pub struct Host {
    pub address: String,
    holder: Process,
    _scratch: TempDir,
}

impl Network {
    pub async fn new() -> Self {
        // The addresses come from the range that is reserved for tests, and the process id keeps
        // two campaigns apart.
        let prefix = format!("198.18.{}", std::process::id() % 256);
        let network = Self {
            address: format!("{prefix}.1"),
            switch: Host::new(String::new()).await,
            prefix,
            joined: 1,
        };
        let switch = &network.switch;
        switch.run("ip link add switch up type bridge").await;
        let name = format!("xdelay{}", std::process::id());
        shell(&[], &network.plug(&name, &network.address, 1)).await;
        switch.run("ip link set port1 master switch up").await;
        network
    }

    pub async fn host(&mut self) -> Host {
        self.joined += 1;
        let number = self.joined;
        let host = Host::new(format!("{}.{number}", self.prefix)).await;
        host.run(&self.plug("eth0", &host.address, number)).await;
        host.run("ip link set lo up").await;
        let connect = format!("ip link set port{number} master switch up");
        self.switch.run(&connect).await;
        host
    }

    fn plug(&self, name: &str, address: &str, port: u8) -> String {
        let switch = self.switch.holder.id();
        format!(
            "ip link add {name} type veth peer name port{port} netns {switch}
            ip address add {address}/24 dev {name}
            ip link set {name} up"
        )
    }
}

impl Host {
    async fn new(address: String) -> Self {
        let scratch = scratch_dir();
        let mut hold = Command::new("unshare");
        hold.args(["--net", "sleep", "infinity"]);
        let mut holder = Process::spawn(&mut hold, &scratch.path().join("host.log"));
        // Until the namespace exists, a command for this host would act on the machine's own
        // network.
        eventually("a network namespace", async || {
            assert_eq!(holder.status(), None, "hosts need root");
            let name = fs::read_to_string(format!("/proc/{}/comm", holder.id()));
            name.is_ok_and(|name| name == "sleep\n")
        })
        .await;
        Self {
            address,
            holder,
            _scratch: scratch,
        }
    }

    /// Returns the command prefix that runs a program on this host.
    pub fn launcher(&self) -> Vec<String> {
        let namespace = format!("--net=/proc/{}/ns/net", self.holder.id());
        vec!["nsenter".into(), namespace]
    }

    /// Silently drops all packets between this host and `addresses`.
    pub async fn cut_off(&self, addresses: &str) {
        self.run(&format!(
            "iptables -A INPUT -s {addresses} -j DROP; iptables -A OUTPUT -d {addresses} -j DROP"
        ))
        .await;
    }

    pub async fn heal(&self) {
        self.run("iptables -F").await;
    }

    async fn run(&self, script: &str) {
        shell(&self.launcher(), script).await;
    }
}

async fn shell(launcher: &[String], script: &str) {
    let mut command = tokio::process::Command::new("env");
    output_of(command.args(launcher).args(["sh", "-ec", script])).await;
}
