//! Checks the login and version of each broker node, and then runs the checks for each vhost.

use std::time::Duration;

use super::Report;
use super::fix_commands;
use crate::amqp::Close;
use crate::amqp::methods::OwnedMethod;
use crate::broker::{BrokerError, Connection, Endpoint};
use crate::intake::arrival_stamps;
use crate::names;
use crate::shell::quote;

/// This RabbitMQ version is the first with at-least-once dead-lettering, which the intake relies
/// on.
const VERSION_MIN: (u32, u32) = (3, 10);
/// This RabbitMQ version is the first that can overwrite a message's arrival timestamp.
const VERSION_WITH_STAMPS: (u32, u32) = (3, 12);
const STAMPS_SETTING: &str = "message_interceptors.incoming.set_header_timestamp.overwrite = true";
const SKEW_MAX_MS: u64 = 1000;
const CHECKS_TIMEOUT: Duration = Duration::from_secs(30);

/// The requirements say which parts of the broker the sidecar is meant to use.
pub struct Requirements {
    pub vhosts: Vec<String>,
    pub fronts: Vec<String>,
    pub has_intake: bool,
    /// This list holds the target exchanges that the operator has named, which may not be all of
    /// them.
    pub exchanges: Vec<String>,
    /// Without the broker's definitions, the doctor looks for harmful policies by their effect on a
    /// canary queue.
    pub uses_canary: bool,
}

/// The checks of one vhost share this context.
pub(super) struct VhostContext<'a> {
    pub endpoint: &'a Endpoint,
    pub connection: &'a Connection,
    pub vhost: &'a str,
    pub requirements: &'a Requirements,
}

impl Report {
    pub async fn check_broker(&mut self, endpoint: &Endpoint, requirements: &Requirements) {
        for text in endpoint.warnings() {
            self.warn("broker", text.clone(), []);
        }
        let mut working = None;
        for node in endpoint.nodes() {
            let only = endpoint.with_only_node(node);
            let address = format!("{}:{}", node.authority.host, node.authority.port);
            let user = &node.authority.userinfo.username;
            match Connection::open(&only, endpoint.vhost(), "doctor").await {
                Ok(connection) => {
                    self.ok("broker", format!("{address} lets {user:?} in"));
                    self.check_version(&address, &connection.negotiated.broker_version);
                    connection.close().await;
                }
                // Code 530 means that the login worked and the vhost was refused, which the vhost's
                // own checks report.
                Err(BrokerError::ConnectionClosed(Close { code: 530, .. })) => {
                    self.ok("broker", format!("{address} lets {user:?} in"));
                }
                Err(error) => {
                    self.report_failed_login(&address, user, error);
                    continue;
                }
            }
            working.get_or_insert((only, user));
        }
        let Some((endpoint, user)) = working else {
            return;
        };
        for vhost in &requirements.vhosts {
            let outcome = match Connection::open(&endpoint, vhost, "doctor").await {
                Ok(connection) => {
                    self.check_vhost(&endpoint, &connection, vhost, requirements)
                        .await
                }
                Err(error) => Err(error),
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
                        &requirements.exchanges,
                    ));
                    self.fail("permissions", format!("vhost {vhost:?}: {text}"), fix);
                }
                Err(error) => {
                    let fix = ["rabbitmq-diagnostics cluster_status".into()];
                    self.fail("broker", format!("vhost {vhost:?}: {error}"), fix);
                }
            }
        }
    }

    fn report_failed_login(&mut self, address: &str, user: &str, error: BrokerError) {
        let BrokerError::ConnectionClosed(Close { code: 403, .. }) = error else {
            let fix = [
                "# On the broker's host, this shows whether it runs, and on which ports:".into(),
                "rabbitmq-diagnostics listeners".into(),
            ];
            return self.fail("broker", error.to_string(), fix);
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
        connection: &Connection,
        vhost: &str,
        requirements: &Requirements,
    ) -> Result<(), BrokerError> {
        let context = VhostContext {
            endpoint,
            connection,
            vhost,
            requirements,
        };
        // The checks that publish come last, because a broker alarm blocks them.
        let checks = async {
            if self.check_own_permissions(&context).await? {
                self.check_topology(&context).await?;
                if vhost == endpoint.vhost() {
                    self.check_shim(&context).await?;
                }
                self.check_stamps(&context).await?;
                self.check_release_permissions(&context).await?;
                if requirements.uses_canary {
                    self.check_canaries(&context).await?;
                }
            }
            connection.close().await;
            Ok(())
        };
        let alarm = tokio::select! {
            outcome = tokio::time::timeout(CHECKS_TIMEOUT, checks) => {
                return outcome.unwrap_or_else(|_| Err(BrokerError::Lost("no answer in time".into())));
            }
            Ok(()) = connection.await_blocked(true) => "a memory or disk alarm holds releases back",
        };
        let fix = [
            "# Free what this names, and releases go on by themselves:".into(),
            "rabbitmq-diagnostics alarms".into(),
        ];
        self.fail("broker", format!("vhost {vhost:?}: {alarm}"), fix);
        Ok(())
    }

    async fn check_stamps(&mut self, context: &VhostContext<'_>) -> Result<(), BrokerError> {
        let vhost = context.vhost;
        let Some(reading) = arrival_stamps::sample(context.connection).await? else {
            let text = format!(
                "vhost {vhost:?}: arrivals get no stamp, so a cancel with another priority can miss its message"
            );
            let able = major_and_minor(&context.connection.negotiated.broker_version)
                >= Some(VERSION_WITH_STAMPS);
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

impl VhostContext<'_> {
    /// Returns the names under which xdelay needs both a fanout exchange and a queue.
    pub fn fanout_queue_names(&self) -> Vec<String> {
        let fronts = self.requirements.fronts.iter().map(|it| names::front(it));
        let is_wanted = |name: &&str| self.requirements.has_intake || *name != names::INTAKE;
        let fixed = names::FIXED_QUEUES.into_iter().filter(is_wanted);
        fixed.map(String::from).chain(fronts).collect()
    }

    /// Calls a method on a new channel. The inner error is the broker's refusal, which closes that
    /// channel.
    pub async fn try_call(
        &self,
        method: OwnedMethod,
    ) -> Result<Result<OwnedMethod, Close>, BrokerError> {
        split_refusal(self.connection.channel().await?.call(method).await)
    }
}

/// Separates the broker's refusal, which becomes the inner error, from a failure of the connection.
pub(super) fn split_refusal<T>(
    outcome: Result<T, BrokerError>,
) -> Result<Result<T, Close>, BrokerError> {
    match outcome {
        Ok(answer) => Ok(Ok(answer)),
        Err(BrokerError::ChannelClosed(close)) => Ok(Err(close)),
        Err(error) => Err(error),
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
