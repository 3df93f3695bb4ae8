//! The admin token, and the files by which commands on the same host find the sidecar.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::hmac;

use crate::reloading::Reloading;

pub const TOKEN_FILE: &str = "admin-token";
pub const ADDRESS_FILE: &str = "admin-address";

/// It has no `Debug`, so that nothing prints the token.
#[derive(Clone)]
pub struct Token(Reloading<String>);

impl Token {
    pub fn new(secret: Reloading<String>) -> Self {
        Self(secret)
    }

    /// Takes the same time however much of `given` is right.
    pub fn matches(&self, given: &str) -> bool {
        let secret = self.0.current();
        let key = hmac_key(&secret);
        let own_tag = hmac::sign(&key, secret.as_bytes());
        hmac::verify(&key, given.trim().as_bytes(), own_tag.as_ref()).is_ok()
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        let value = headers.get(header::AUTHORIZATION);
        let parts = value.and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        parts.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && self.matches(given)
        })
    }

    /// Proof that a holder of the token stated `claim`.
    pub fn sign(&self, claim: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&hmac_key(&self.0.current()), claim.as_bytes()))
    }

    pub fn verify(&self, claim: &str, proof: &str) -> bool {
        let tag = BASE64_URL_SAFE_NO_PAD.decode(proof);
        let key = hmac_key(&self.0.current());
        tag.is_ok_and(|tag| hmac::verify(&key, claim.as_bytes(), &tag).is_ok())
    }
}

fn hmac_key(secret: &str) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())
}

pub fn new_secret() -> io::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// The address by which this host reaches a listener.
pub fn local_address(mut listener: SocketAddr) -> SocketAddr {
    if listener.ip().is_unspecified() {
        listener.set_ip(match listener {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    listener
}

/// Writes one line that only this user can read.
pub fn write_private_file(folder: &Path, name: &str, line: &str) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let mut file = options.open(folder.join(name))?;
    file.write_all(format!("{line}\n").as_bytes())?;
    file.sync_all()
}
