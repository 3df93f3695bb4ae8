//! Declares the gateway's flags, and turns them into its options.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use globset::{Glob, GlobSet};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::common_flags::parse_name;
use crate::broker::Endpoint;
use crate::gateway::{Options, TlsPaths};
use crate::message::time::parse_duration_flag;

/// These file descriptors are kept for the store, the broker connections, the HTTP port, and
/// clients that are being refused.
const RESERVED_FILE_DESCRIPTORS: u64 = 512;

#[derive(clap::Args)]
#[command(next_help_heading = "Gateway")]
pub struct GatewayArgs {
    /// Where to take AMQP clients that were written for the plugin, such as 0.0.0.0:5680 [default: off]
    #[arg(long, env = "XDELAY_GATEWAY_LISTEN", value_name = "ADDR")]
    gateway_listen: Option<String>,

    /// Exchanges that are delayed ones although no client declares them so, such as 'jobs.*'. Repeatable
    #[arg(long, env = "XDELAY_DELAYED_EXCHANGE", value_name = "GLOB", value_delimiter = ',', value_parser = parse_glob)]
    delayed_exchange: Vec<Glob>,

    /// The gateway's certificate chain, as PEM. With it, clients connect by amqps
    #[arg(
        long,
        env = "XDELAY_GATEWAY_CERT_FILE",
        value_name = "FILE",
        requires = "gateway_key_file"
    )]
    gateway_cert_file: Option<PathBuf>,

    /// The certificate's key, as PEM
    #[arg(
        long,
        env = "XDELAY_GATEWAY_KEY_FILE",
        value_name = "FILE",
        requires = "gateway_cert_file"
    )]
    gateway_key_file: Option<PathBuf>,

    /// Take only clients with a certificate from these authorities, as PEM
    #[arg(
        long,
        env = "XDELAY_GATEWAY_CLIENT_CA_FILE",
        value_name = "FILE",
        requires = "gateway_cert_file"
    )]
    gateway_client_ca_file: Option<PathBuf>,

    /// Take clients with no certificate, although the broker then sees that of --amqp-cert-file
    #[arg(
        long,
        env = "XDELAY_GATEWAY_ALLOW_NO_CLIENT_CERT",
        value_parser = BoolishValueParser::new()
    )]
    gateway_allow_no_client_cert: bool,

    /// The broker's loopback_users, whom the gateway keeps local too. Repeatable; '' for none
    #[arg(long, env = "XDELAY_GATEWAY_LOCAL_USER", value_name = "NAME", value_delimiter = ',', default_value = "guest", value_parser = parse_name)]
    gateway_local_user: Vec<String>,

    /// The most clients at a time
    #[arg(long, env = "XDELAY_GATEWAY_MAX_CONNECTIONS", value_name = "COUNT", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    gateway_max_connections: u32,

    /// How long a client may take to log in
    #[arg(long, env = "XDELAY_GATEWAY_HANDSHAKE_TIMEOUT", value_name = "DURATION", default_value = "10s", value_parser = parse_duration_flag)]
    gateway_handshake_timeout: u64,

    /// The largest body of a delayed message
    #[arg(
        long,
        env = "XDELAY_GATEWAY_MAX_MESSAGE_BYTES",
        value_name = "SIZE",
        default_value = "16MiB"
    )]
    gateway_max_message_bytes: ByteSize,

    /// How much of delayed messages one connection may have in open transactions
    #[arg(
        long,
        env = "XDELAY_GATEWAY_MAX_TRANSACTION_BYTES",
        value_name = "SIZE",
        default_value = "64MiB"
    )]
    gateway_max_transaction_bytes: ByteSize,
}

impl GatewayArgs {
    /// Returns the gateway's address. An empty address counts as none, so that a user can turn off
    /// the gateway that a container image turns on.
    fn address(&self) -> Option<&str> {
        self.gateway_listen
            .as_deref()
            .filter(|it| !it.trim().is_empty())
    }

    /// Returns the gateway's address if the gateway is on and serves no TLS.
    pub fn address_without_tls(&self) -> Option<&str> {
        self.address().filter(|_| self.gateway_cert_file.is_none())
    }

    /// Fails if clients without a certificate would gain from xdelay's. The broker sees xdelay's
    /// certificate for every gateway client, so the gateway has to check the clients' certificates
    /// itself.
    pub fn check_client_certificates(&self, broker: &Endpoint) -> Result<()> {
        ensure!(
            self.address().is_none()
                || !broker.has_client_certificate()
                || self.gateway_client_ca_file.is_some()
                || self.gateway_allow_no_client_cert,
            "the gateway would let any client with a password reach the broker with the certificate of --amqp-cert-file: require client certificates with --gateway-client-ca-file, or accept that with --gateway-allow-no-client-cert"
        );
        Ok(())
    }

    /// Returns the gateway's address and options, or `None` if the gateway is off.
    pub fn options(&self, fronts: &[String], data_dir: &Path) -> Result<Option<(String, Options)>> {
        let Some(address) = self.address() else {
            return Ok(None);
        };
        let identity = self
            .gateway_cert_file
            .clone()
            .zip(self.gateway_key_file.clone());
        let tls = identity.map(|(certificate, key)| TlsPaths {
            certificate,
            key,
            client_authority: self.gateway_client_ca_file.clone(),
        });
        let local_users = self.gateway_local_user.iter().filter(|it| !it.is_empty());
        let options = Options {
            delayed_exchanges: GlobSet::new(&self.delayed_exchange)?.into(),
            fronts: fronts.into(),
            data_dir: data_dir.into(),
            local_users: local_users.cloned().collect(),
            tls: tls.map(TlsPaths::load).transpose()?,
            max_connections: connections_within_file_limit(self.gateway_max_connections),
            handshake_timeout: Duration::from_millis(self.gateway_handshake_timeout),
            max_message_bytes: self.gateway_max_message_bytes.as_u64() as usize,
            max_transaction_bytes: self.gateway_max_transaction_bytes.as_u64() as usize,
        };
        Ok(Some((address.into(), options)))
    }
}

/// Raises the limit on open files, and returns how many clients fit within it. Each client takes
/// two sockets, and the store must never run out of file descriptors.
fn connections_within_file_limit(wanted: u32) -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let possible = (files.saturating_sub(RESERVED_FILE_DESCRIPTORS) / 2).max(1);
    if possible < wanted.into() {
        tracing::warn!(
            "the gateway takes only {possible} clients: raise the limit of {files} open files"
        );
    }
    possible.min(wanted.into()) as usize
}

fn parse_glob(text: &str) -> Result<Glob, globset::Error> {
    Glob::new(text.trim())
}
