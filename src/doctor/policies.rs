//! Checks whether a RabbitMQ policy harms xdelay's queues.
//!
//! Only the broker's definitions name the policies. Without definitions, the doctor fills a canary
//! queue and watches whether its messages disappear.

use std::time::Duration;

use super::broker::{VhostContext, split_refusal};
use super::{Report, Requirements};
use crate::amqp::methods;
use crate::broker::policy_canary::{self, CanaryState};
use crate::broker::{BrokerError, Connection};
use crate::migrate::definitions::Definitions;
use crate::migrate::harmful_policies::{
    Exemption, PRIORITY_MIN, PolicyKind, missing_exemptions, served_vhosts,
};
use crate::migrate::inventory::{DelayedExchange, delayed_exchanges};
use crate::names;

const CHECK: &str = "policies";
/// The messages in the doctor's own canary queue have to last this long.
const CANARY_WAIT: Duration = Duration::from_secs(3);
/// If the doctor is interrupted, the broker deletes its canary queue after this long.
const CANARY_EXPIRES_MS: i32 = 60_000;
const WITH_DEFINITIONS: &str =
    "`xdelay doctor --definitions FILE` with the file of `rabbitmqctl export_definitions FILE`";

impl Report {
    pub fn check_policies(
        &mut self,
        definitions: &Definitions,
        requirements: &Requirements,
    ) -> anyhow::Result<()> {
        let mut exchanges = delayed_exchanges(definitions)?;
        let listed = definitions.vhosts();
        let mut vhosts = Vec::new();
        for (position, vhost) in requirements.vhosts.iter().enumerate() {
            // The definitions of a single vhost do not name it, so they are taken to describe the
            // default vhost.
            if position == 0 && listed.iter().all(|it| it.is_empty()) {
                vhosts.push((vhost.clone(), String::new()));
            } else if listed.contains(vhost.as_str()) {
                vhosts.push((vhost.clone(), vhost.clone()));
            } else {
                let text = format!("vhost {vhost:?} is not in the definitions");
                self.warn(CHECK, text, [format!("# Run {WITH_DEFINITIONS}")]);
            }
        }
        // The gateway and the fronts also serve vhosts that no flag names.
        for vhost in served_vhosts(definitions, &exchanges) {
            if !vhost.is_empty() && !requirements.vhosts.iter().any(|it| it == vhost) {
                vhosts.push((vhost.into(), vhost.into()));
            }
        }
        for (vhost, listed_as) in vhosts {
            exchanges.extend(requirements.fronts.iter().map(|name| DelayedExchange {
                vhost: listed_as.clone(),
                name: name.clone(),
                ..Default::default()
            }));
            let missing = missing_exemptions(definitions, &exchanges, [&*listed_as]);
            if missing.is_empty() {
                let text = format!("vhost {vhost:?}: no policy harms xdelay's queues");
                self.ok(CHECK, text);
            }
            for mut exemption in missing {
                exemption.vhost.clone_from(&vhost);
                let text = format!("vhost {vhost:?}: {}", exemption.causes.join("; "));
                self.fail(CHECK, text, [exemption.command()]);
            }
        }
        Ok(())
    }

    pub(super) async fn check_canaries(
        &mut self,
        context: &VhostContext<'_>,
    ) -> Result<(), BrokerError> {
        let vhost = context.vhost;
        let mut fix = vec![
            format!("# To name the policy, run {WITH_DEFINITIONS}."),
            format!("# This outranks a priority below {PRIORITY_MIN}, but no operator policy:"),
            Exemption::new(PolicyKind::Policy, vhost).command(),
        ];
        let loss = match split_refusal(does_new_canary_last(context.connection).await)? {
            Err(close) => {
                let text = format!("vhost {vhost:?}: cannot try a queue: {}", close.text);
                self.warn(CHECK, text, [format!("# Run {WITH_DEFINITIONS}")]);
                return Ok(());
            }
            Ok(false) => "a policy removes messages from xdelay's queues".into(),
            // The sidecar's own canary can reveal a longer TTL, because its messages are older,
            // especially if no sidecar has run for a while.
            Ok(true)
                if policy_canary::state(context.connection, names::CANARY).await?
                    == CanaryState::Depleted =>
            {
                fix.push("# Once that is done, `xdelay run` refills the queue".into());
                format!("a policy has removed the messages of {}", names::CANARY)
            }
            Ok(true) => {
                let text = format!(
                    "vhost {vhost:?}: messages last {} s in xdelay's queues; add --definitions to check for other limits",
                    CANARY_WAIT.as_secs()
                );
                self.ok(CHECK, text);
                return Ok(());
            }
        };
        self.fail(CHECK, format!("vhost {vhost:?}: {loss}"), fix);
        Ok(())
    }
}

async fn does_new_canary_last(connection: &Connection) -> Result<bool, BrokerError> {
    let name = names::temporary();
    policy_canary::declare_and_fill(
        connection,
        &name,
        vec![("x-expires", CANARY_EXPIRES_MS.into())],
    )
    .await?;
    tokio::time::sleep(CANARY_WAIT).await;
    let state = policy_canary::state(connection, &name).await?;
    let mut channel = connection.channel().await?;
    channel.call(methods::delete_queue(&name)).await?;
    Ok(state == CanaryState::Intact)
}
