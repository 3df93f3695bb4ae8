//! Parses the URL of the management API, and keeps its login apart from what may be shown.

use anyhow::{Result, ensure};
use base64::prelude::*;
use percent_encoding::percent_decode_str;
use ureq::http::Uri;

pub const FORMAT_ADVICE: &str = "give the management API as http://USER:PASSWORD@HOST:15672, with \
                                 special characters in the password percent-encoded";

pub struct Address {
    /// The base ends in `/api`, and has no login.
    pub base: String,
    /// In a URL of one vhost's definitions, this is the end of the path, such as `/%2f`.
    pub vhost: String,
    pub login: Option<Login>,
}

/// A login has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl Address {
    /// Takes the address of the API or of the management page. No error quotes `text`.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let scheme = scheme.to_ascii_lowercase();
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // With `/`, `?` or `#` in the password, a part of the password would pass for the host.
        ensure!(!rest.contains('@'), FORMAT_ADVICE);
        let (login, host) = match authority.rsplit_once('@') {
            Some((login, host)) => (Some(Login::parse(login)), host),
            None => (None, authority),
        };
        let path = rest.split(['?', '#']).next().unwrap_or_default();
        let path = format!("{}/", path.trim_end_matches('/'));
        let (prefix, vhost) = path
            .split_once("/api/definitions")
            .unwrap_or((path.trim_end_matches("/api/"), ""));
        let base = format!("{scheme}://{host}{}/api", prefix.trim_end_matches('/'));
        let has_host = base.parse::<Uri>().is_ok_and(|uri| {
            let name = uri.host().unwrap_or_default();
            !name.is_empty() && (name == host || uri.port().is_some())
        });
        ensure!(
            has_host && matches!(&*scheme, "http" | "https"),
            FORMAT_ADVICE
        );
        let vhost = vhost.trim_end_matches('/').into();
        Ok(Self { base, vhost, login })
    }
}

impl Login {
    fn parse(text: &str) -> Self {
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        let decode = |it| percent_decode_str(it).decode_utf8_lossy().into_owned();
        Self {
            user: decode(user),
            password: decode(password),
        }
    }

    /// Returns the value of the `authorization` header.
    pub fn authorization(&self) -> String {
        let pair = format!("{}:{}", self.user, self.password);
        format!("Basic {}", BASE64_STANDARD.encode(pair))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_and_the_api_have_one_base() {
        for (text, base) in [
            ("rabbit:15672", "http://rabbit:15672/api"),
            (" HTTPS://me:pw@rabbit/ ", "https://rabbit/api"),
            ("http://[::1]:15672/#/queues", "http://[::1]:15672/api"),
            ("http://rabbit/mq/api/", "http://rabbit/mq/api"),
            ("http://rabbit/api/definitions/%2f", "http://rabbit/api"),
        ] {
            assert_eq!(Address::parse(text).unwrap().base, base);
        }
    }

    #[test]
    fn a_password_is_read_whole_or_refused_unquoted() {
        for password in ["hunter2@:", "hunter2%40%3A"] {
            let address = Address::parse(&format!("http://me:{password}@rabbit")).unwrap();
            assert_eq!(address.login.unwrap().password, "hunter2@:");
            assert_eq!(address.base, "http://rabbit/api");
        }
        for text in [
            "http://me:12/hunter2@rabbit",
            "http://me:12#hunter2@rabbit",
            "http://me:hunter2",
            "amqp://me:hunter2@rabbit",
            "http://me:hunter2@",
        ] {
            let error = Address::parse(text).err().expect(text);
            assert_eq!(error.to_string(), FORMAT_ADVICE);
        }
    }
}
