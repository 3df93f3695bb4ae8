//! Keeps clients from logging in with privileges that belong to the gateway.
//!
//! The broker sees the gateway's address and certificate, not the client's. The broker still checks
//! the client's password itself.

use bytes::Bytes;

use crate::amqp::methods::ReplyCode;
use crate::amqp::{Close, Table};

/// A login policy decides who may log in over one connection.
#[derive(Clone, Debug, Default)]
pub struct LoginPolicy {
    /// These users may log in only from the broker's host. The field is set when the client is on
    /// another host and the broker would take it for a local client.
    pub local_users: Option<Vec<String>>,
}

/// A login is the client's side of the handshake so far. It has the password, and so no `Debug`.
#[derive(Clone)]
pub struct Login {
    pub mechanism: Bytes,
    pub response: Bytes,
    /// These frames are for the broker, which replies to each group with one method.
    pub requests: Vec<Vec<u8>>,
}

impl LoginPolicy {
    /// Returns true for a mechanism that uses no certificate and cannot hide a local-only user.
    pub fn allows_mechanism(&self, mechanism: &[u8]) -> bool {
        match mechanism {
            b"PLAIN" | b"AMQPLAIN" => true,
            b"ANONYMOUS" => self.local_users.is_none(),
            _ => false,
        }
    }

    pub fn check(&self, mechanism: &[u8], response: &[u8]) -> Result<(), Close> {
        if !self.allows_mechanism(mechanism) {
            return Err(ReplyCode::AccessRefused.because(format_args!(
                "the gateway does not pass on the mechanism {:?}: log in with a user and a password",
                String::from_utf8_lossy(mechanism)
            )));
        }
        let mut local_users = self.local_users.iter().flatten();
        match local_users.find(|user| may_name(mechanism, response, user.as_bytes())) {
            Some(user) => Err(ReplyCode::AccessRefused.because(format_args!(
                "user '{user}' can only connect via localhost: use another user, or see --gateway-local-user"
            ))),
            None => Ok(()),
        }
    }
}

/// Returns true if any broker version could read this user from the response.
fn may_name(mechanism: &[u8], response: &[u8], user: &[u8]) -> bool {
    if mechanism == b"PLAIN" {
        let mut all_but_the_password = response.rsplit(|&byte| byte == 0).skip(1);
        return all_but_the_password.any(|field| field == user);
    }
    Table::parse(response).map_or(true, |fields| {
        fields.all("LOGIN").any(|login| *login.data == *user)
    })
}

/// Returns what the client's properties say about its support for `connection.blocked`.
pub fn supports_blocked(properties: &Table<'_>) -> Option<bool> {
    let capabilities = properties.get_exact("capabilities")?.as_table()?;
    Some(*capabilities.get_exact("connection.blocked")?.data == [1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_client_is_never_a_local_user() {
        let remote = LoginPolicy {
            local_users: Some(vec!["guest".into()]),
        };
        let refused: [(&[u8], &[u8]); 6] = [
            (b"PLAIN", b"\0guest\0guest"),
            (b"PLAIN", b"guest\0guest\0guest"),
            (b"PLAIN", b"\0guest\0guest\0"),
            (b"AMQPLAIN", b"\x05LOGINS\0\0\0\x05guest"),
            (b"AMQPLAIN", b"\x05LOGINS\0\0"),
            (b"ANONYMOUS", b""),
        ];
        for (mechanism, response) in refused {
            assert_eq!(remote.check(mechanism, response).unwrap_err().code, 403);
            assert_eq!(LoginPolicy::default().check(mechanism, response), Ok(()));
        }
        assert_eq!(remote.check(b"PLAIN", b"\0orders\0guest"), Ok(()));
    }

    #[test]
    fn nobody_logs_in_with_the_gateways_certificate() {
        assert!(LoginPolicy::default().check(b"EXTERNAL", b"").is_err());
    }
}
