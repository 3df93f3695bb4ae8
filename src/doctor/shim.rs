//! Asks the shim whether every node has it, and which of its messages xdelay's user cannot handle.

use super::broker::VhostContext;
use super::{Report, fix_commands};
use crate::broker::{BrokerError, Connection};
use crate::message::Target;
use crate::shim::package::PLUGIN_NAME;
use crate::shim::session::Session;

const CHECK: &str = "shim";

impl Report {
    pub(super) async fn check_shim(
        &mut self,
        context: &VhostContext<'_>,
    ) -> Result<(), BrokerError> {
        let Some(answer) = Session::open(context.connection).await?.audit().await? else {
            let text = "the broker has no shim, so x-delayed-message needs the gateway";
            self.ok(CHECK, text.into());
            return Ok(());
        };
        let (before, user) = (self.findings.len(), &context.connection.negotiated.user);
        let permit = |vhost: &str| fix_commands::set_permissions(vhost, user, &[]);
        if answer.nodes_without_shim > 0 {
            let text = format!("nodes without the shim: {}", answer.nodes_without_shim);
            let enable = format!("rabbitmq-plugins enable {PLUGIN_NAME}");
            self.fail(CHECK, text, ["# On every node:".into(), enable]);
        }
        for vhost in &answer.closed {
            let text =
                format!("vhost {vhost:?}: delayed messages wait, and {user:?} may not read them");
            self.fail(CHECK, text, permit(vhost));
        }
        for target in &answer.unwritable {
            let (vhost, exchange) = (&target.vhost, &target.exchange);
            let text = format!(
                "vhost {vhost:?}: {user:?} may not release to the delayed exchange {exchange:?}"
            );
            self.fail(CHECK, text, permit(vhost));
        }
        for Target { vhost, exchange } in &answer.ordinary {
            let text = format!(
                "vhost {vhost:?}: the exchange {exchange:?} has x-delayed-type but an ordinary type, so it delays only behind the gateway"
            );
            self.warn(CHECK, text, ["xdelay migrate shim".into()]);
        }
        let is_named = |vhost: &str| context.requirements.vhosts.iter().any(|it| it == vhost);
        for vhost in answer.queues.keys().filter(|it| !is_named(it)) {
            let connection = &Connection::open(context.endpoint, vhost, "doctor").await?;
            let context = VhostContext {
                connection,
                vhost,
                ..*context
            };
            self.check_own_permissions(&context).await?;
            connection.close().await;
        }
        if self.findings[before..].iter().all(|it| it.fix.is_empty()) {
            let text = format!(
                "every node has it; vhosts that use it: {}",
                answer.queues.len()
            );
            self.ok(CHECK, text);
        }
        Ok(())
    }
}
