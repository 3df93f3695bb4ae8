//! Checks the admin token and signs with it, and writes the files by which commands on the same
//! host find the sidecar.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::hmac;

use crate::reloaded_files::Reloading;

pub const TOKEN_FILE: &str = "admin-token";
pub const ADDRESS_FILE: &str = "admin-address";

/// This type has no `Debug`, so that nothing can print the token.
#[derive(Clone)]
pub struct Token(Reloading<String>);

impl Token {
    pub fn new(secret: Reloading<String>) -> Self {
        Self(secret)
    }

    /// Returns true if `given` is the token. The comparison takes constant time.
    pub fn matches(&self, given: &str) -> bool {
        let secret = self.0.current();
        let key = hmac_key(&secret);
        let own_tag = hmac::sign(&key, secret.as_bytes());
        hmac::verify(&key, given.trim().as_bytes(), own_tag.as_ref()).is_ok()
    }

    /// Returns a signature of `text` that only a holder of the token can make.
    pub fn sign(&self, text: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&hmac_key(&self.0.current()), text.as_bytes()))
    }

    pub fn verify(&self, text: &str, signature: &str) -> bool {
        let tag = BASE64_URL_SAFE_NO_PAD.decode(signature);
        let key = hmac_key(&self.0.current());
        tag.is_ok_and(|tag| hmac::verify(&key, text.as_bytes(), &tag).is_ok())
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

/// Returns the address by which this host reaches a listener.
pub fn local_address(mut listener: SocketAddr) -> SocketAddr {
    if listener.ip().is_unspecified() {
        listener.set_ip(match listener {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    listener
}

/// Writes a file of one line that only this user can read.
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
