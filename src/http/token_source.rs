//! Finds the admin token in a flag, in a file or in the data folder, and creates one if there is
//! none.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::token::{self, ADDRESS_FILE, TOKEN_FILE, Token};
use crate::reloaded_files::{Reloading, SecretFile};

/// A reloaded token counts as half written if it is shorter than both this length and the old
/// token.
const RELOADED_LENGTH_MIN: usize = 16;

/// The token comes from `file` if that is given, else from `value`, else from the data folder.
#[derive(Default)]
pub struct TokenSource {
    pub value: Option<String>,
    pub file: Option<PathBuf>,
}

impl TokenSource {
    /// Returns the token that was given, or else the token in the data folder.
    pub fn find(&self, data_dir: &Path) -> anyhow::Result<Option<String>> {
        Ok(self.read(data_dir)?.map(|(token, _)| token))
    }

    /// Returns the token, together with its file if it came from a file.
    fn read(&self, data_dir: &Path) -> anyhow::Result<Option<(String, Option<SecretFile>)>> {
        let given = self.value.as_deref().map(str::trim);
        let default_path = data_dir.join(TOKEN_FILE);
        let file = match (&self.file, given.filter(|it| !it.is_empty())) {
            (Some(path), _) => {
                let file = SecretFile::read(path)?;
                ensure!(!file.text().is_empty(), "{} has no token", path.display());
                file
            }
            (None, Some(token)) => return Ok(Some((validate(token)?, None))),
            (None, None) if matches!(default_path.try_exists(), Ok(false)) => return Ok(None),
            (None, None) => SecretFile::read(&default_path)?,
        };
        let token = validate(file.text())?;
        Ok((!token.is_empty()).then_some((token, Some(file))))
    }

    /// Returns the sidecar's token, which the first start creates if none is given. Also writes the
    /// HTTP address to the data folder, where commands look for it.
    ///
    /// A failure to write either file is only logged, because a sidecar with a shared store needs
    /// no writable data folder.
    pub fn load_or_create(&self, data_dir: &Path, http: SocketAddr) -> anyhow::Result<Token> {
        let address = token::local_address(http).to_string();
        if let Err(error) = token::write_private_file(data_dir, ADDRESS_FILE, &address) {
            tracing::debug!("commands will not find the address in the data folder: {error}");
        }
        if let Some((secret, file)) = self.read(data_dir)? {
            return Ok(reloading_token(secret, file));
        }
        let secret = token::new_secret().context("cannot make an admin token")?;
        let file = data_dir.join(TOKEN_FILE);
        match token::write_private_file(data_dir, TOKEN_FILE, &secret) {
            Ok(()) => {
                tracing::info!(file = %file.display(), "made a token for the API and the page")
            }
            Err(error) => tracing::warn!(
                "nobody can use the API or the page: set XDELAY_ADMIN_TOKEN, since {} cannot be written ({error})",
                file.display()
            ),
        }
        let written = SecretFile::read(&file).ok();
        let written = written.filter(|it| it.text() == secret);
        Ok(reloading_token(secret, written))
    }
}

fn reloading_token(secret: String, file: Option<SecretFile>) -> Token {
    let update = |last: &String, text: &str| {
        let least = last.len().min(RELOADED_LENGTH_MIN);
        ensure!(
            text.len() >= least,
            "the admin token may be half written: give one of {RELOADED_LENGTH_MIN} characters or more"
        );
        validate(text)
    };
    Token::new(Reloading::secret(secret, file.as_ref(), update))
}

fn validate(token: &str) -> anyhow::Result<String> {
    ensure!(
        token.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
        "the admin token goes into an HTTP header, so it has to be one line of ASCII"
    );
    Ok(token.into())
}
