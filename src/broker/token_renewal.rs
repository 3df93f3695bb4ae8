//! This file gives an open connection each new OAuth 2 token that replaces the one it logged in
//! with.
//!
//! The broker ends a connection, or refuses its publishes, once its token has expired. The releases
//! that the broker had not confirmed would then be repeated.

use std::convert::Infallible;
use std::time::Duration;

use amq_protocol::uri::AMQPUserInfo;

use super::handshake::try_login;
use super::{Node, try_node};
use crate::amqp::methods::{self, OwnedMethod};

/// A JSON Web Token starts with `{"`, in base64.
const TOKEN_PREFIX: &str = "eyJ";
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct TokenRenewal {
    pub node: Node,
    pub vhost: String,
    /// This is the login that the broker currently knows the connection by.
    pub login: AMQPUserInfo,
}

impl TokenRenewal {
    /// Sends `connection.update-secret` for each new token. A new password needs no update, because
    /// the broker checks a password only at the login.
    pub async fn run(mut self, send: impl Fn(OwnedMethod)) -> Infallible {
        let mut logins = self.node.login.changes();
        loop {
            let is_new_token = |it: &AMQPUserInfo| {
                let secrets = [&it.password, &self.login.password];
                secrets[0] != secrets[1] && secrets.iter().all(|it| it.starts_with(TOKEN_PREFIX))
            };
            let Ok(login) = logins.wait_for(is_new_token).await.map(|it| it.clone()) else {
                return std::future::pending().await;
            };
            // The broker would end this connection over a bad token, so a separate connection tries
            // the token first.
            let trial = Box::pin(try_login(&self.node, &login, &self.vhost));
            if let Err(error) = try_node(&self.node, trial).await {
                let vhost = &self.vhost;
                tracing::warn!(vhost, "a connection keeps its earlier token: {error}");
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            }
            send(methods::update_secret(
                &login.password,
                "the URL file has a new token",
            ));
            self.login = login;
        }
    }
}
