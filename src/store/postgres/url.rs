//! This file parses the database's URL as libpq does, and reloads its login and certificates.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use itertools::Itertools;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, LoadBalanceHosts, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::{self, Verification};
use crate::reloaded_files::{Reloading, SecretFile};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(1);
/// A server that acknowledges no TCP data for this long counts as gone.
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(4);
const TARGET_SESSION_ATTRS: [&str; 6] = [
    "any",
    "read-write",
    "read-only",
    "primary",
    "standby",
    "prefer-standby",
];
const URL_HINT: &str = "write postgres://user:password@host:5432/database, with / ? and @ in a name or password percent-encoded";

#[derive(Clone)]
pub struct Address {
    pub(super) config: Reloading<Config>,
    pub(super) tls: Reloading<MakeRustlsConnect>,
    check: Verification,
}

/// A parsed URL is split into the driver's options and the TLS options that the driver does not
/// know.
struct Url {
    config: Config,
    files: tls::Files,
    check: Verification,
}

impl Address {
    /// Parses a URL. No error repeats any part of the URL, except the name of a file or of a
    /// parameter.
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        Self::new(url, None)
    }

    /// Reads the URL from a file. Each connection logs in with the user and password that the file
    /// holds at that time.
    pub fn from_file(file: &SecretFile) -> anyhow::Result<Self> {
        Self::new(file.text(), Some(file))
    }

    fn new(url: &str, file: Option<&SecretFile>) -> anyhow::Result<Self> {
        let url = Url::parse(url)?;
        let (first, files, check) = (url.config.clone(), url.files.clone(), url.check);
        let paths = [&files.authority, &files.certificate, &files.key];
        let paths = paths.into_iter().flatten().cloned().collect();
        let connector = move || Ok(MakeRustlsConnect::new(tls::config(&files, check)?));
        Ok(Self {
            config: Reloading::secret(first, file, move |_, text| url.with_login_of(text)),
            tls: Reloading::new(paths, connector)?,
            check,
        })
    }

    /// Returns the hosts that are reached over TCP with no check of their certificate.
    pub fn unverified_hosts(&self) -> Vec<String> {
        let unverified = |host: &Host| match host {
            Host::Tcp(name) if self.check == Verification::Nothing => Some(name.clone()),
            _ => None,
        };
        let config = self.config.current();
        config.get_hosts().iter().filter_map(unverified).collect()
    }
}

impl Url {
    fn parse(url: &str) -> anyhow::Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let schemes = ["postgres", "postgresql"];
        ensure!(schemes.contains(&&*scheme.to_lowercase()), URL_HINT);
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        // Part of a password would otherwise be taken for a host, and be sent to a name server.
        ensure!(place.matches('@').count() <= 1, URL_HINT);

        // The driver leaves certificates to its caller, so the TLS parameters are taken out here.
        let (mut mode, mut files, mut others) = (String::new(), tls::Files::default(), Vec::new());
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            let file = Some(PathBuf::from(&*value));
            match &*name.to_lowercase() {
                "sslmode" => mode = value.to_lowercase(),
                "sslrootcert" => files.authority = file,
                "sslcert" => files.certificate = file,
                "sslkey" => files.key = file,
                // xdelay has to write, so each of libpq's values leads to the same server.
                "target_session_attrs" => ensure!(
                    TARGET_SESSION_ATTRS.contains(&&*value.to_lowercase()),
                    "target_session_attrs is one of {}",
                    TARGET_SESSION_ATTRS.join(", ")
                ),
                _ => {
                    let parameter = parameter.replace('@', "%40");
                    let is_known = format!("postgres://?{parameter}").parse::<Config>().is_ok();
                    // With a `?` in the password, what looks like a name is a part of that
                    // password.
                    ensure!(
                        is_known || query.contains('@'),
                        "xdelay does not know the parameter {name:?}, or its value"
                    );
                    others.push(parameter);
                }
            }
        }
        let url = format!("postgres://{place}?{}", others.iter().join("&"));
        let mut config: Config = url.parse().map_err(|_| {
            anyhow!("it has a bad port, or a parameter that is not known: {URL_HINT}")
        })?;
        ensure!(!config.get_hosts().is_empty(), "it has no host: {URL_HINT}");

        let system = files.authority.take_if(|it| it.as_os_str() == "system");
        let (ssl_mode, check) = match &*mode {
            "disable" => (SslMode::Disable, Verification::Nothing),
            "verify-full" => (SslMode::Require, Verification::Name),
            _ if system.is_some() => (SslMode::Require, Verification::Name),
            "verify-ca" if files.authority.is_none() => bail!("verify-ca needs sslrootcert"),
            "" | "require" | "verify-ca" if files.authority.is_some() => {
                (SslMode::Require, Verification::Authority)
            }
            "require" => (SslMode::Require, Verification::Nothing),
            "" | "allow" | "prefer" => (SslMode::Prefer, Verification::Nothing),
            _ => bail!("sslmode is one of disable, prefer, require, verify-ca and verify-full"),
        };
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        config
            .ssl_mode(ssl_mode)
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            // In a fixed order, a former primary that hangs would hide the new one for good.
            .load_balance_hosts(LoadBalanceHosts::Random)
            .keepalives_idle(KEEPALIVE_PERIOD)
            .keepalives_interval(KEEPALIVE_PERIOD)
            .tcp_user_timeout(TCP_USER_TIMEOUT);
        Ok(Self {
            config,
            files,
            check,
        })
    }

    /// Returns this URL's options with the user and password of another URL. Nothing else is taken,
    /// because a URL that is cut short can still be valid, and may name another database or lack
    /// its `sslmode`.
    fn with_login_of(&self, url: &str) -> anyhow::Result<Config> {
        let (new, mut config) = (Self::parse(url)?, self.config.clone());
        let mut hosts = new.config.get_hosts().iter();
        ensure!(
            hosts.any(|host| config.get_hosts().contains(host)),
            "the URL has none of the hosts in use: restart xdelay to change them"
        );
        match (new.config.get_user(), new.config.get_password()) {
            (None, _) if config.get_user().is_some() => bail!("the URL has no user"),
            (_, None) if config.get_password().is_some() => bail!("the URL has no password"),
            (user, password) => {
                user.map(|user| config.user(user));
                password.map(|password| config.password(password));
            }
        }
        if (&new.config, &new.files, new.check) != (&config, &self.files, self.check) {
            tracing::warn!(
                "only the user and password for PostgreSQL are reloaded: restart xdelay for the URL's other changes"
            );
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_unverified_unless_its_certificate_is_checked() {
        let count = |url| Address::parse(url).unwrap().unverified_hosts().len();
        assert_eq!(count("postgres://one,two/jobs?sslmode=require"), 2);
        assert_eq!(count("postgres://one,two/jobs?sslmode=verify-full"), 0);
    }

    #[test]
    fn reads_urls_as_people_write_them() {
        let url =
            " PostgreSQL://me:p%40ss@one,two:6432/jobs?SSLMODE=Require&connect_timeout=7&\r\n";
        let config = Url::parse(url).unwrap().config;
        assert_eq!(config.get_password(), Some(&b"p@ss"[..]));
        assert_eq!(config.get_ports(), [5432, 6432]);
        assert_eq!(config.get_dbname(), Some("jobs"));
        assert_eq!(config.get_ssl_mode(), SslMode::Require);
        assert_eq!(config.get_connect_timeout(), Some(&Duration::from_secs(7)));
    }

    #[test]
    fn refuses_a_bad_url_without_repeating_it() {
        for url in [
            "",
            "host=db password=hunter2",
            "mysql://me:hunter2@db/jobs",
            "postgres://me:x@hunter2@db/jobs",
            "postgres://me:x?hunter2=@db/jobs",
            "postgres://me:hunter2@db:port/jobs",
            "postgres://me:hunter2@/jobs",
            "postgres://me:hunter2@db/jobs?sslmode=yes",
            "postgres://me:hunter2@db/jobs?sslmode=verify-ca",
            "postgres://me:hunter2@db/jobs?sslcert=alone.pem",
        ] {
            let error = format!("{:#}", Address::parse(url).err().expect(url));
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
