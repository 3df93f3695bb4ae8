//! The broker's nodes, and the visit to each vhost.

use std::time::Duration;

use super::Report;
use super::fix_commands;
use crate::amqp::Close;
use crate::amqp::methods::OwnedMethod;
use crate::broker::{BrokerError, Connection, Endpoint};
use crate::intake::arrival_stamps;
use crate::names;
use crate::shell::quote;

/// The first with at-least-once dead-lettering, which the intake relies on.
const VERSION_MIN: (u32, u32) = (3, 10);
/// The first that can overwrite arrival stamps.
const VERSION_WITH_STAMPS: (u32, u32) = (3, 12);
const STAMPS_SETTING: &str = "message_interceptors.incoming.set_header_timestamp.overwrite = true";
const SKEW_MAX_MS: u64 = 1000;
const CHECKS_TIMEOUT: Duration = Duration::from_secs(30);

/// What the sidecar is meant to use.
pub struct Requirements {
    pub vhosts: Vec<String>,
    pub fronts: Vec<String>,
    pub has_intake: bool,
    /// The targets, as far as the operator names them.
    pub exchanges: Vec<String>,
    /// Whether to look for harmful policies by their effect, for want of definitions.
    pub uses_canary: bool,
}

pub(super) struct VhostConnection<'a> {
    pub endpoint: &'a Endpoint,
    pub link: &'a Connection,
    pub vhost: &'a str,
    pub requirements: &'a Requirements,
}

impl Report {
    pub async fn check_broker(&mut self, endpoint: &Endpoint, wanted: &Requirements) {
        for text in endpoint.warnings() {
            self.warn("broker", text.clone(), []);
        }
        let mut working = None;
        for node in endpoint.nodes() {
            let only = endpoint.with_only_node(node);
            let address = format!("{}:{}", node.authority.host, node.authority.port);
            let user = &node.authority.userinfo.username;
            match Connection::open(&only, endpoint.vhost(), "doctor").await {
                Ok(link) => {
                    self.ok("broker", format!("{address} lets {user:?} in"));
                    self.check_version(&address, &link.negotiated.broker_version);
                    link.close().await;
                }
                // The login worked. The vhost's own visit reports the rest.
                Err(BrokerError::ConnectionClosed(Close { code: 530, .. })) => {
                    self.ok("broker", format!("{address} lets {user:?} in"));
                }
                Err(fault) => {
                    self.report_failed_login(&address, user, fault);
                    continue;
                }
            }
            working.get_or_insert((only, user));
        }
        let Some((endpoint, user)) = working else {
            return;
        };
        for vhost in &wanted.vhosts {
            let outcome = match Connection::open(&endpoint, vhost, "doctor").await {
                Ok(link) => self.check_vhost(&endpoint, &link, vhost, wanted).await,
                Err(fault) => Err(fault),
            };
            match outcome {
                Ok(()) => {}
                Err(BrokerError::ConnectionClosed(close) | BrokerError::ChannelClosed(close))
                    if let Some(limit) = close.limit() =>
                {
                    let fix = [format!("# {}", limit.advice())];
                    self.fail("broker", format!("vhost {vhost:?}: {}", close.text), fix);
                }
                Err(BrokerError::ConnectionClosed(Close { code: 530, text })) => {
                    let mut fix = vec![format!("rabbitmqctl add_vhost {}", quote(vhost))];
                    fix.extend(fix_commands::set_permissions(
                        vhost,
                        user,
                        &wanted.exchanges,
                    ));
                    self.fail("permissions", format!("vhost {vhost:?}: {text}"), fix);
                }
                Err(fault) => {
                    let fix = ["rabbitmq-diagnostics cluster_status".into()];
                    self.fail("broker", format!("vhost {vhost:?}: {fault}"), fix);
                }
            }
        }
    }

    fn report_failed_login(&mut self, address: &str, user: &str, fault: BrokerError) {
        let BrokerError::ConnectionClosed(Close { code: 403, .. }) = fault else {
            let fix = [
                "# On the broker's host, this shows whether it runs, and on which ports:".into(),
                "rabbitmq-diagnostics listeners".into(),
            ];
            return self.fail("broker", fault.to_string(), fix);
        };
        let fix = match user {
            "guest" => vec![
                "# guest works on the broker's own host only. Put this user in --amqp-url:".into(),
                "rabbitmqctl add_user xdelay".into(),
            ],
            _ => vec![
                "# Correct the password in --amqp-url. If the user does not exist:".into(),
                format!("rabbitmqctl add_user {}", quote(user)),
            ],
        };
        let text = format!("{address} refuses the login of {user:?}");
        self.fail("broker", text, fix);
    }

    fn check_version(&mut self, address: &str, version: &str) {
        let text = format!("{address} runs RabbitMQ {version}");
        let (major, minor) = VERSION_MIN;
        let fix = [format!("# Use RabbitMQ {major}.{minor} or later")];
        match major_and_minor(version) {
            Some(release) if release >= VERSION_MIN => self.ok("version", text),
            Some(_) => self.fail("version", format!("{text}, which is too old"), fix),
            None => self.warn("version", format!("{address} names no version"), fix),
        }
    }

    async fn check_vhost(
        &mut self,
        endpoint: &Endpoint,
        link: &Connection,
        vhost: &str,
        wanted: &Requirements,
    ) -> Result<(), BrokerError> {
        let visit = VhostConnection {
            endpoint,
            link,
            vhost,
            requirements: wanted,
        };
        // Those that publish come last, since an alarm stops them.
        let checks = async {
            if self.check_own_permissions(&visit).await? {
                self.check_topology(&visit).await?;
                self.check_stamps(&visit).await?;
                self.check_release_permissions(&visit).await?;
                if wanted.uses_canary {
                    self.check_canaries(&visit).await?;
                }
            }
            link.close().await;
            Ok(())
        };
        let alarm = tokio::select! {
            outcome = tokio::time::timeout(CHECKS_TIMEOUT, checks) => {
                return outcome.unwrap_or_else(|_| Err(BrokerError::Lost("no answer in time".into())));
            }
            Ok(()) = link.await_blocked(true) => "a memory or disk alarm holds releases back",
        };
        let fix = [
            "# Free what this names, and releases go on by themselves:".into(),
            "rabbitmq-diagnostics alarms".into(),
        ];
        self.fail("broker", format!("vhost {vhost:?}: {alarm}"), fix);
        Ok(())
    }

    async fn check_stamps(&mut self, visit: &VhostConnection<'_>) -> Result<(), BrokerError> {
        let vhost = visit.vhost;
        let Some(reading) = arrival_stamps::sample(visit.link).await? else {
            let text = format!(
                "vhost {vhost:?}: arrivals get no stamp, so a cancel with another priority can miss its message"
            );
            let able =
                major_and_minor(&visit.link.negotiated.broker_version) >= Some(VERSION_WITH_STAMPS);
            let fix = match able {
                true => vec![
                    "# On each node, then restart it. It also overwrites every message's timestamp:"
                        .into(),
                    format!("echo '{STAMPS_SETTING}' >> /etc/rabbitmq/rabbitmq.conf"),
                ],
                false => vec!["# Use the gateway, or RabbitMQ 3.12 or later".into()],
            };
            self.warn("stamps", text, fix);
            let text = "without stamps, this clock cannot be compared with the broker's";
            let fix = ["timedatectl show --property NTPSynchronized".into()];
            self.warn("clock", text.into(), fix);
            return Ok(());
        };
        self.ok("stamps", format!("vhost {vhost:?}: arrivals are stamped"));
        let skew_ms = reading.wall_ms.abs_diff(reading.stamp_ms);
        if skew_ms <= SKEW_MAX_MS {
            self.ok("clock", format!("within {skew_ms} ms of the broker's"));
            return Ok(());
        }
        let side = match reading.wall_ms > reading.stamp_ms {
            true => "ahead of",
            false => "behind",
        };
        let seconds = skew_ms as f64 / 1000.0;
        let text = format!("{seconds:.1} s {side} the broker's");
        let fix = [
            "# On this host and on the broker's:".into(),
            "timedatectl set-ntp true".into(),
        ];
        self.warn("clock", text, fix);
        Ok(())
    }
}

impl VhostConnection<'_> {
    /// The names that are both an exchange and a queue.
    pub fn fanout_queue_names(&self) -> Vec<String> {
        let fronts = self.requirements.fronts.iter().map(|it| names::front(it));
        let is_wanted = |name: &&str| self.requirements.has_intake || *name != names::INTAKE;
        let fixed = names::FIXED_QUEUES.into_iter().filter(is_wanted);
        fixed.map(String::from).chain(fronts).collect()
    }

    /// The broker's answer, on a channel that it may close.
    pub async fn try_call(
        &self,
        method: OwnedMethod,
    ) -> Result<Result<OwnedMethod, Close>, BrokerError> {
        split_refusal(self.link.channel().await?.call(method).await)
    }
}

/// Tells the broker's no from a connection that failed.
pub(super) fn split_refusal<T>(
    outcome: Result<T, BrokerError>,
) -> Result<Result<T, Close>, BrokerError> {
    match outcome {
        Ok(answer) => Ok(Ok(answer)),
        Err(BrokerError::ChannelClosed(close)) => Ok(Err(close)),
        Err(fault) => Err(fault),
    }
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Level::{Fail, Ok, Warn};

    #[test]
    fn versions_compare_as_numbers() {
        let mut report = Report::default();
        for version in ["3.9.29", "3.10.0", "4.0.0-rc.1", ""] {
            report.check_version("rabbit:5672", version);
        }
        let levels: Vec<_> = report.findings.iter().map(|it| it.level).collect();
        assert_eq!(levels, [Fail, Ok, Ok, Warn]);
    }
}
