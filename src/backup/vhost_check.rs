//! Asks the broker whether the vhosts that an import names can be opened.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::timeout;

use crate::broker::{BrokerError, Connection, Endpoint};

const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
const WARNINGS_MAX: usize = 20;

pub struct VhostCheck<'a> {
    endpoint: &'a Endpoint,
    /// This map holds each vhost that was asked about, with the broker's refusal if it gave one.
    refusals: HashMap<Arc<str>, Option<String>>,
    /// A backup can be restored while the broker is down, so the import then goes on unchecked.
    is_broker_down: bool,
}

impl<'a> VhostCheck<'a> {
    pub fn new(endpoint: &'a Endpoint) -> Self {
        Self {
            endpoint,
            refusals: HashMap::default(),
            is_broker_down: false,
        }
    }

    /// Refuses a message in a vhost that cannot be opened, because it could never be released. A
    /// mark or a front in such a vhost does no harm, and an export may have those of a deleted one,
    /// so they only get a warning.
    pub async fn check(
        &mut self,
        vhost: &Arc<str>,
        is_message: bool,
        warnings: &mut Vec<String>,
    ) -> Result<(), String> {
        if !self.is_broker_down && !self.refusals.contains_key(vhost) {
            let warning = self.ask(vhost).await;
            warnings.extend(warning.filter(|_| warnings.len() < WARNINGS_MAX));
        }
        match self.refusals.get(vhost) {
            Some(Some(refusal)) if is_message => Err(refusal.clone()),
            _ => Ok(()),
        }
    }

    /// Asks the broker to open a vhost and records the answer. Returns a warning unless it opens.
    async fn ask(&mut self, vhost: &Arc<str>) -> Option<String> {
        let opened = timeout(
            BROKER_TIMEOUT,
            Connection::open(self.endpoint, vhost, "import"),
        )
        .await;
        let refusal = match opened.unwrap_or(Err(BrokerError::Lost("it did not answer".into()))) {
            Ok(connection) => {
                connection.close().await;
                None
            }
            Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_refused() => Some(format!(
                "the vhost {vhost:?} cannot be opened ({}): create it and give the user of --amqp-url permissions in it, or change or remove its lines",
                close.text
            )),
            Err(error) => {
                self.is_broker_down = true;
                return Some(format!(
                    "the broker could not say whether the vhosts exist: {error}"
                ));
            }
        };
        self.refusals.insert(vhost.clone(), refusal.clone());
        refusal
    }
}
