//! Checks that xdelay's exchanges and queues exist, work, and have the arguments that xdelay
//! declares.
//!
//! The checks declare only what already exists, so they create nothing.

use super::Report;
use super::broker::{VhostContext, split_refusal};
use super::fix_commands;
use crate::amqp::methods::QueueCounts;
use crate::broker::topology::{self, QueueVersion};
use crate::broker::{BrokerError, QueueHealthCheck};
use crate::names;
use crate::shell::quote;

const CHECK: &str = "topology";

impl Report {
    pub(super) async fn check_topology(
        &mut self,
        context: &VhostContext<'_>,
    ) -> Result<(), BrokerError> {
        let vhost = context.vhost;
        let before = self.findings.len();
        let mut missing = Vec::new();
        for name in context.fanout_queue_names() {
            let exists = [
                self.check_queue(context, &name).await?,
                self.check_exchange(context, &name).await?,
            ];
            missing.extend(exists.contains(&false).then_some(name));
        }
        self.check_queue_liveness(context).await;
        let read = match context.requirements.has_intake {
            true => "the intake",
            false => {
                self.check_leftover_intake(context).await?;
                "its queues"
            }
        };
        let is_read = queue_counts(context, names::OWNER_ALIVE)
            .await?
            .is_some_and(|it| it.consumers > 0);
        let start = || ["xdelay run".into()];
        if !missing.is_empty() {
            let text = format!("vhost {vhost:?}: not declared yet: {}", missing.join(", "));
            self.warn(CHECK, text, start());
        } else if !is_read {
            let text = format!("vhost {vhost:?}: no sidecar reads {read}");
            self.warn(CHECK, text, start());
        } else if self.findings.len() == before {
            let text = format!("vhost {vhost:?}: complete, and a sidecar reads {read}");
            self.ok(CHECK, text);
        }
        let dead = queue_counts(context, names::DEAD)
            .await?
            .map_or(0, |it| it.messages);
        if dead > 0 {
            let text = format!("vhost {vhost:?}: messages in {}: {dead}", names::DEAD);
            let fix = [format!("xdelay dead list --vhost {}", quote(vhost))];
            self.warn("dead-letters", text, fix);
        }
        Ok(())
    }

    async fn check_queue_liveness(&mut self, context: &VhostContext<'_>) {
        let vhost = context.vhost;
        let mut liveness =
            QueueHealthCheck::new(context.endpoint, vhost, &context.connection.negotiated);
        for name in context
            .fanout_queue_names()
            .into_iter()
            .chain([names::SETTINGS.into()])
        {
            // The other checks report a queue that is missing or forbidden.
            if liveness.is_down(&name).await == Ok(true) {
                let text =
                    format!("vhost {vhost:?}: queue {name:?} has crashed or has no majority");
                let (vhost, name) = (quote(vhost), quote(&name));
                let fix = [
                    "# Start the nodes of the members that are down. The broker's log shows a crash:".into(),
                    format!("rabbitmq-queues quorum_status --vhost {vhost} {name}"),
                ];
                self.fail(CHECK, text, fix);
            }
        }
        liveness.close().await;
    }

    /// Reports an intake that remains although `--no-intake` is given, because the broker confirms
    /// publishes to it that nobody will read.
    async fn check_leftover_intake(
        &mut self,
        context: &VhostContext<'_>,
    ) -> Result<(), BrokerError> {
        let (vhost, name) = (context.vhost, names::INTAKE);
        let mut fix = Vec::new();
        if has_exchange(context, name).await? {
            fix.push(fix_commands::delete_exchange(vhost, name));
        }
        match queue_counts(context, name).await? {
            None if fix.is_empty() => return Ok(()),
            None => {}
            Some(QueueCounts {
                messages: 0,
                consumers: 0,
            }) => fix.push(fix_commands::delete_queue(vhost, name)),
            Some(QueueCounts { messages, .. }) => {
                fix = vec![
                    format!(
                        "# Stop its publishers, and let xdelay read its messages ({messages}) without --no-intake."
                    ),
                    "# Then restart xdelay with --no-intake, and run the doctor again".into(),
                ];
            }
        }
        let text = format!(
            "vhost {vhost:?}: {name} still takes messages, and with --no-intake nobody reads them"
        );
        self.fail(CHECK, text, fix);
        Ok(())
    }

    /// Checks the queue's arguments, and returns true if the queue exists.
    async fn check_queue(
        &mut self,
        context: &VhostContext<'_>,
        name: &str,
    ) -> Result<bool, BrokerError> {
        let Some(found) = queue_counts(context, name).await? else {
            return Ok(false);
        };
        let mut channel = context.connection.channel().await?;
        match split_refusal(topology::declare_with_version(&mut channel, name).await)? {
            Ok((_, QueueVersion::Current)) => {}
            Ok((_, QueueVersion::Outdated)) => {
                self.report_outdated_queue(context.vhost, name, found)
            }
            Err(close) => {
                let fix = match found.messages {
                    0 => fix_commands::delete_queue(context.vhost, name),
                    messages => {
                        format!(
                            "# Move its messages ({messages}) elsewhere, and run the doctor again"
                        )
                    }
                };
                self.fail(CHECK, close.text, [fix]);
            }
        }
        Ok(true)
    }

    fn report_outdated_queue(&mut self, vhost: &str, name: &str, found: QueueCounts) {
        let restart = "# xdelay replaces the queue when it starts and finds it empty";
        let (risk, fix) = match name {
            names::EXPIRED => ("drop its messages", vec![restart.into()]),
            names::DEAD => {
                let list = format!("xdelay dead list --vhost {}", quote(vhost));
                let advice = format!("{restart}. Replay or purge these first:");
                ("drop its messages", vec![advice, list])
            }
            _ => {
                let advice =
                    "# To replace it, stop what publishes to it, let it run empty, and stop xdelay";
                let last_step = match (found.messages, found.consumers) {
                    (0, 0) => fix_commands::delete_queue(vhost, name),
                    _ => "# Then run the doctor again".into(),
                };
                let fix = vec![advice.into(), last_step];
                ("hold its redeliveries back, from RabbitMQ 4.3", fix)
            }
        };
        let text = format!(
            "vhost {vhost:?}: queue {name:?} has the arguments of xdelay 0.2, so a policy could {risk}"
        );
        self.warn(CHECK, text, fix);
    }

    /// Checks the exchange's arguments, and returns true if the exchange exists.
    async fn check_exchange(
        &mut self,
        context: &VhostContext<'_>,
        name: &str,
    ) -> Result<bool, BrokerError> {
        if !has_exchange(context, name).await? {
            return Ok(false);
        }
        if let Err(close) = context
            .try_call(topology::declare_own_exchange(name))
            .await?
        {
            let fix = [
                "# If an application uses this name, move it to another exchange first".into(),
                fix_commands::delete_exchange(context.vhost, name),
            ];
            self.fail(CHECK, close.text, fix);
        }
        Ok(true)
    }
}

async fn has_exchange(context: &VhostContext<'_>, name: &str) -> Result<bool, BrokerError> {
    Ok(split_refusal(topology::has_exchange(context.connection, name).await)?.unwrap_or(false))
}

async fn queue_counts(
    context: &VhostContext<'_>,
    name: &str,
) -> Result<Option<QueueCounts>, BrokerError> {
    let channel = &mut context.connection.channel().await?;
    Ok(split_refusal(topology::queue_counts(channel, name).await)?.ok())
}
