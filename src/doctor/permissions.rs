//! Checks the permissions of xdelay's broker user, by making requests that have no effect.
//!
//! The broker checks permissions before anything else, so any refusal other than 403 means that the
//! request was permitted.

use super::broker::{VhostContext, split_refusal};
use super::{Report, fix_commands};
use crate::amqp::methods::{self, OwnedMethod};
use crate::amqp::{Close, Properties, Property};
use crate::broker::{BrokerError, DryRun};
use crate::names;

const CHECK: &str = "permissions";
/// No exchange has this name and no allow-list contains it, so only a catch-all permission matches
/// it.
const UNLISTED: &str = "any exchange, asked about by xdelay doctor";

impl Report {
    /// Returns true if the user may configure, write and read xdelay's own exchanges and queues.
    pub(super) async fn check_own_permissions(
        &mut self,
        context: &VhostContext<'_>,
    ) -> Result<bool, BrokerError> {
        let (vhost, user) = (context.vhost, &context.connection.negotiated.user);
        let made_up = [names::BACK_PREFIX, names::TEMPORARY_PREFIX].map(|it| format!("{it}doctor"));
        let fixed = context
            .fanout_queue_names()
            .into_iter()
            .chain([names::OWNER, names::OWNER_ALIVE, names::SETTINGS].map(Into::into));
        for name in fixed.chain(made_up) {
            for method in [needs_configure(&name), needs_write_and_read(&name)] {
                if let Err(Close { code: 403, text }) = context.try_call(method).await? {
                    let fix =
                        fix_commands::set_permissions(vhost, user, &context.requirements.exchanges);
                    self.fail(CHECK, text, fix);
                    return Ok(false);
                }
            }
        }
        let text = format!("vhost {vhost:?}: may configure, write and read x-delayed*");
        self.ok(CHECK, text);
        Ok(true)
    }

    pub(super) async fn check_release_permissions(
        &mut self,
        context: &VhostContext<'_>,
    ) -> Result<(), BrokerError> {
        let (vhost, exchanges) = (context.vhost, &context.requirements.exchanges);
        let fix =
            || fix_commands::set_permissions(vhost, &context.connection.negotiated.user, exchanges);
        let plain = Properties::default();
        if exchanges.is_empty() && dry_run_publish(context, "", &plain).await?.is_err() {
            let text = format!(
                "vhost {vhost:?}: may not release to the default exchange; to check an allow-list, name its targets with --exchange"
            );
            self.warn(CHECK, text, fix());
        }
        for exchange in exchanges {
            match dry_run_publish(context, exchange, &plain).await? {
                Ok(_) => {
                    let text = format!("vhost {vhost:?}: may release to {exchange:?}");
                    self.ok(CHECK, text);
                }
                Err(Close { code: 404, text }) => {
                    let fix = ["# Declare it before its first message falls due".into()];
                    self.warn("topology", text, fix);
                }
                Err(Close { text, .. }) => self.fail(CHECK, text, fix()),
            }
        }
        if context.requirements.has_intake
            && let Err(Close { code: 404, .. }) = dry_run_publish(context, UNLISTED, &plain).await?
        {
            let text =
                format!("vhost {vhost:?}: whoever may write to x-delayed can reach every exchange");
            let fix = "# Run with --no-intake if nobody publishes there, or give xdelay's user write permission on its targets only";
            self.warn("exposure", text, [fix.into()]);
        }
        let mut foreign = Properties::default();
        foreign.set(Property::UserId, b"x-delayed.probe");
        if let Err(Close { code: 406, .. }) =
            dry_run_publish(context, names::DEAD, &foreign).await?
        {
            let text = "without the impersonator tag, user_id arrives as x-delayed-user-id";
            self.ok(CHECK, format!("vhost {vhost:?}: {text}"));
        }
        Ok(())
    }
}

/// Publishes inside a transaction and rolls it back, so that the broker runs its checks and
/// delivers nothing.
async fn dry_run_publish(
    context: &VhostContext<'_>,
    exchange: &str,
    properties: &Properties<'_>,
) -> Result<Result<OwnedMethod, Close>, BrokerError> {
    let dry_run = DryRun::new(exchange.as_bytes(), b"", properties);
    let mut channel = context.connection.channel().await?;
    channel.call(methods::select_transactions()).await?;
    channel.publish(dry_run.publish_method(), &dry_run.properties, b"");
    split_refusal(channel.call(methods::roll_back()).await)
}

/// Returns a declare that needs the configure permission, but whose invalid argument creates no
/// queue.
fn needs_configure(name: &str) -> OwnedMethod {
    let arguments = methods::table([("x-message-ttl", (-1).into())]);
    methods::declare_queue(name, |it| it.arguments = arguments)
}

/// Returns an unbind that needs the write and read permissions, but names a binding that does not
/// exist.
fn needs_write_and_read(name: &str) -> OwnedMethod {
    methods::unbind(name, name, "xdelay doctor")
}
