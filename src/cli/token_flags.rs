//! The flags that give the admin token, to the sidecar and to the commands.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::http::token::{self, ADDRESS_FILE, TOKEN_FILE, Token};
use crate::reloading::{Reloading, SecretFile};

/// A new token that is shorter than both this and the one before it counts as half written.
const RELOADED_LENGTH_MIN: usize = 16;

#[derive(clap::Args)]
pub struct TokenArgs {
    /// The token for the API and the page [default: the file admin-token in the data folder]
    #[arg(
        long,
        env = "XDELAY_ADMIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN"
    )]
    admin_token: Option<String>,

    /// A file with the token, in place of --admin-token. A new token in it needs no restart
    #[arg(long, env = "XDELAY_ADMIN_TOKEN_FILE", value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
}

impl TokenArgs {
    /// The token that was given, or else the one in the data folder.
    pub fn find(&self, data_dir: &Path) -> anyhow::Result<Option<String>> {
        Ok(self.read(data_dir)?.map(|(token, _)| token))
    }

    /// The token, and its file if it came from one.
    fn read(&self, data_dir: &Path) -> anyhow::Result<Option<(String, Option<SecretFile>)>> {
        let given = self.admin_token.as_deref().map(str::trim);
        let made = data_dir.join(TOKEN_FILE);
        let file = match (&self.admin_token_file, given.filter(|it| !it.is_empty())) {
            (Some(path), _) => {
                let file = SecretFile::read(path)?;
                ensure!(!file.text().is_empty(), "{} has no token", path.display());
                file
            }
            (None, Some(token)) => return Ok(Some((checked(token)?, None))),
            (None, None) if matches!(made.try_exists(), Ok(false)) => return Ok(None),
            (None, None) => SecretFile::read(&made)?,
        };
        let token = checked(file.text())?;
        Ok((!token.is_empty()).then_some((token, Some(file))))
    }

    /// The sidecar's token, made at its first start if need be. Leaves the address beside it.
    ///
    /// With a shared store the data folder need not be writable.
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
        checked(text)
    };
    Token::new(Reloading::secret(secret, file.as_ref(), update))
}

fn checked(token: &str) -> anyhow::Result<String> {
    ensure!(
        token.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
        "the admin token goes into an HTTP header, so it has to be one line of ASCII"
    );
    Ok(token.into())
}
