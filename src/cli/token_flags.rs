//! Declares the flags that give the admin token to the sidecar and to the commands that call it.

use std::path::PathBuf;

use crate::http::token_source::TokenSource;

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
    pub fn source(&self) -> TokenSource {
        TokenSource {
            value: self.admin_token.clone(),
            file: self.admin_token_file.clone(),
        }
    }
}
