//! Checks that the management API can be read, and that it and xdelay's user see the same vhosts.

use super::{Report, Requirements, fix_commands};
use crate::broker::{BrokerError, Connection, Endpoint};
use crate::management::api::{Api, Cause};
use crate::management::listing::{CLOSED, HIDDEN};
use crate::migrate::definitions::Definitions;
use crate::shell::quote;

const CHECK: &str = "management";

impl Report {
    /// Adds the vhosts that the sidecar would find and serve to `requirements`. Returns the policies
    /// as definitions, if the API could be read.
    pub async fn check_management(
        &mut self,
        api: &Api,
        endpoint: &Endpoint,
        requirements: &mut Requirements,
    ) -> Option<Definitions> {
        if let Some(text) = api.warning() {
            self.warn(CHECK, text.into(), []);
        }
        let api_user = quote(&api.user());
        let listing = match api.list().await {
            Ok(listing) => listing,
            Err(error) => {
                let fix = match error.cause {
                    Cause::Refused(_) => [
                        "# If the password is right. This replaces the user's tags:".into(),
                        format!("rabbitmqctl set_user_tags {api_user} management"),
                    ],
                    _ => [
                        "# On the broker's host, this shows the port of the HTTP API:".into(),
                        "rabbitmq-diagnostics listeners".into(),
                    ],
                };
                self.fail(CHECK, error.to_string(), fix);
                return None;
            }
        };
        let text = format!(
            "{} answers; vhosts: {}; ordinary exchanges that carry x-delayed-type: {}",
            api.base(),
            listing.vhosts.len(),
            listing.to_mark.len()
        );
        self.ok(CHECK, text);
        for vhost in &requirements.vhosts {
            if !listing.vhosts.contains(&**vhost) && try_vhost(endpoint, vhost).await.is_ok() {
                let fix = format!(
                    "rabbitmqctl set_permissions -p {} {api_user} '^$' '^$' '^$'",
                    quote(vhost)
                );
                self.fail(CHECK, format!("vhost {vhost:?}: {HIDDEN}"), [fix]);
            }
        }
        for vhost in &listing.vhosts {
            if requirements.vhosts.iter().any(|it| **it == **vhost) {
                continue;
            }
            match try_vhost(endpoint, vhost).await {
                Ok(()) => requirements.vhosts.push(vhost.to_string()),
                Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_refused() => {
                    if listing.has_exchange_to_mark(vhost) {
                        let user = endpoint.nodes()[0].current_login().username;
                        let fix = fix_commands::set_permissions(vhost, &user, &[]);
                        self.fail(CHECK, format!("vhost {vhost:?}: {CLOSED}"), fix);
                    }
                }
                Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_missing() => {}
                // The check of the broker names any other cause.
                Err(_) => break,
            }
        }
        Some(listing.definitions)
    }
}

async fn try_vhost(endpoint: &Endpoint, vhost: &str) -> Result<(), BrokerError> {
    let connection = Connection::open(endpoint, vhost, "doctor").await?;
    connection.close().await;
    Ok(())
}
