//! This file parses a broker's URL, including the TLS parameters that RabbitMQ defines for it.

use std::path::PathBuf;
use std::str::FromStr;

use amq_protocol::uri::{AMQPScheme, AMQPUri, AMQPUserInfo};
use anyhow::{Context, anyhow};
use percent_encoding::percent_decode_str;
use tokio_rustls::rustls::pki_types::ServerName;

const FORMAT_ADVICE: &str = "write amqp://user:password@host:5672/vhost, with / ? # and @ in a name or password percent-encoded";
/// [`AMQPUri`] reads these parameters.
const URI_PARAMETERS: [&str; 5] = [
    "heartbeat",
    "connection_timeout",
    "channel_max",
    "frame_max",
    "auth_mechanism",
];

/// `TlsFiles` names the PEM files for TLS connections to the broker.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsFiles {
    /// The certificate authorities in this file replace the system's.
    pub authority: Option<PathBuf>,
    /// These files hold a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, PartialEq)]
pub struct Url {
    /// Never log this field, because its `Display` shows the password.
    pub uri: AMQPUri,
    pub(super) files: TlsFiles,
    /// TLS asks for this name, and expects it in the certificate, in place of the host's name.
    pub(super) server_name: Option<String>,
    /// Each parameter that has no effect gets a warning. A warning never includes the parameter's
    /// value.
    pub(super) warnings: Vec<String>,
    has_login: bool,
}

impl Url {
    /// Reads URLs that are separated by lines, commas or spaces.
    pub fn parse_list(text: &str) -> anyhow::Result<Vec<Self>> {
        // A password may have a comma in it.
        let text = text.replace(",amqp", "\namqp").replace(" amqp", "\namqp");
        let urls = text.lines().map(|url| url.trim().trim_end_matches(','));
        urls.filter(|url| !url.is_empty()).map(str::parse).collect()
    }

    pub(super) fn is_secure(&self) -> bool {
        self.uri.scheme == AMQPScheme::AMQPS
    }

    /// Replaces the files that the URL names with those that the command-line flags name.
    pub(super) fn override_tls_files(&mut self, flags: &TlsFiles) {
        if replace(&mut self.files.authority, &flags.authority) {
            self.warn_ignored("cacertfile", "--amqp-ca-file is used in its place");
        }
        if replace(&mut self.files.identity, &flags.identity) {
            self.warn_ignored("certfile", "--amqp-cert-file is used in its place");
        }
    }

    /// Returns the user and password that `text`, the new content of the URL file, has for this
    /// node.
    ///
    /// Nothing else is taken from the new URL, because a URL that is cut short can still be valid
    /// and name another host or vhost. The host follows the password, so if the host is right, the
    /// password is complete.
    pub(super) fn login_in(&self, text: &str) -> anyhow::Result<AMQPUserInfo> {
        let (host, port) = (&self.uri.authority.host, self.uri.authority.port);
        let is_this_node = |it: &Self| {
            (&it.uri.authority.host, it.uri.authority.port) == (host, port)
                && (it.has_login || !self.has_login)
        };
        let mut new = Self::parse_list(text)?
            .into_iter()
            .find(is_this_node)
            .with_context(|| {
                format!(
                    "the file has no login for {host}:{port}: restart xdelay to change the nodes"
                )
            })?;
        let earlier = self.uri.authority.userinfo.clone();
        let login = std::mem::replace(&mut new.uri.authority.userinfo, earlier);
        new.has_login = self.has_login;
        if new != *self {
            tracing::warn!(
                "only the user and password for {host}:{port} are reloaded: restart xdelay for the URL's other changes"
            );
        }
        Ok(login)
    }

    fn read_parameters(&mut self, query: &str) {
        let (mut certificate, mut key) = (None, None);
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            let file = (!value.is_empty()).then(|| PathBuf::from(&*value));
            match name {
                _ if URI_PARAMETERS.contains(&name) => {}
                "cacertfile" | "certfile" | "keyfile" | "verify" | "server_name_indication"
                    if !self.is_secure() =>
                {
                    self.warn_ignored(name, "TLS needs amqps://");
                }
                "cacertfile" => self.files.authority = file,
                "certfile" => certificate = file,
                "keyfile" => key = file,
                "verify" if value == "verify_peer" => {}
                "verify" => {
                    self.warn_ignored(name, "xdelay always checks the broker's certificate")
                }
                "server_name_indication" => {
                    if value != "disable" && ServerName::try_from(&*value).is_ok() {
                        self.server_name = Some(value.into());
                    } else {
                        self.warn_ignored(
                            name,
                            "xdelay always asks for a host's name, and checks it",
                        );
                    }
                }
                "password" => self.warn_ignored(name, "give a key file that is not encrypted"),
                "depth" | "fail_if_no_peer_cert" => {
                    self.warn_ignored(name, "xdelay has no such setting")
                }
                // With a `?` in the password, what looks like a name is a part of that password.
                _ if query.contains('@') => {
                    self.warn_ignored("with an unknown name", FORMAT_ADVICE)
                }
                _ => self.warn_ignored(&format!("{name:?}"), "xdelay does not know it"),
            }
        }
        if certificate.is_none() && key.is_some() {
            self.warn_ignored("keyfile", "give certfile too");
        }
        // As in RabbitMQ, the certificate's file may hold the key.
        self.files.identity = certificate.map(|it| (it.clone(), key.unwrap_or(it)));
    }

    fn warn_ignored(&mut self, name: &str, advice: &str) {
        self.warnings.push(format!(
            "the parameter {name} in --amqp-url is ignored: {advice}"
        ));
    }
}

impl FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let unusable = |cause| anyhow!("--amqp-url is not usable ({cause}): {FORMAT_ADVICE}");
        let (place, query) = text.split_once('?').unwrap_or((text, ""));
        let mut url = Self {
            uri: text.parse().map_err(unusable)?,
            files: TlsFiles::default(),
            server_name: None,
            warnings: Vec::new(),
            has_login: place.contains('@'),
        };
        url.read_parameters(query);
        Ok(url)
    }
}

/// Sets `own` to `preferred`, if that is given. Returns true if this replaced a different value.
fn replace<T: Clone + PartialEq>(own: &mut Option<T>, preferred: &Option<T>) -> bool {
    preferred
        .as_ref()
        .is_some_and(|new| own.replace(new.clone()).is_some_and(|old| old != *new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_that_is_cut_short_gives_the_whole_password_or_an_error_without_it() {
        let running: Url = "amqp://rabbit:old@rabbit/shop".parse().unwrap();
        let new = "amqp://rabbit:5672hunter2@rabbit/shop?heartbeat=5";
        for end in 0..=new.len() {
            match running.login_in(&new[..end]) {
                Ok(login) => assert_eq!(login.password, "5672hunter2"),
                Err(error) => assert!(end < new.len() && !format!("{error:#}").contains("hunter")),
            }
        }
    }

    #[test]
    fn no_warning_shows_a_password() {
        for url in [
            "amqp://me:12?hunter2@host",
            "amqps://host?password=hunter2&other=hunter2",
        ] {
            let warnings = url.parse::<Url>().unwrap().warnings.concat();
            assert!(!warnings.is_empty() && !warnings.contains("hunter2"));
        }
    }
}
