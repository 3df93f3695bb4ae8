//! What the sidecar's user may do, found by asking for things that have no effect.
//!
//! The broker checks permissions ahead of all else, so any refusal but 403 means "permitted".

use super::broker::{VhostConnection, split_refusal};
use super::{Report, fix_commands};
use crate::amqp::methods::{self, OwnedMethod};
use crate::amqp::{Close, Properties, Property};
use crate::broker::{BrokerError, DryRun};
use crate::names;

const CHECK: &str = "permissions";
/// An exchange that does not exist, and that no allow-list has.
const UNLISTED: &str = "any exchange, asked about by xdelay doctor";

impl Report {
    /// Whether the user has every right to the sidecar's own names.
    pub(super) async fn check_own_permissions(
        &mut self,
        visit: &VhostConnection<'_>,
    ) -> Result<bool, BrokerError> {
        let (vhost, user) = (visit.vhost, &visit.link.negotiated.user);
        let made_up = [names::BACK_PREFIX, names::TEMPORARY_PREFIX].map(|it| format!("{it}doctor"));
        let fixed = visit
            .fanout_queue_names()
            .into_iter()
            .chain([names::OWNER, names::OWNER_ALIVE, names::SETTINGS].map(Into::into));
        for name in fixed.chain(made_up) {
            for method in [needs_configure(&name), needs_write_and_read(&name)] {
                if let Err(Close { code: 403, text }) = visit.try_call(method).await? {
                    let fix =
                        fix_commands::set_permissions(vhost, user, &visit.requirements.exchanges);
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
        visit: &VhostConnection<'_>,
    ) -> Result<(), BrokerError> {
        let (vhost, exchanges) = (visit.vhost, &visit.requirements.exchanges);
        let fix = || fix_commands::set_permissions(vhost, &visit.link.negotiated.user, exchanges);
        let plain = Properties::default();
        if exchanges.is_empty() && dry_run_publish(visit, "", &plain).await?.is_err() {
            let text = format!(
                "vhost {vhost:?}: may not release to the default exchange; to check an allow-list, name its targets with --exchange"
            );
            self.warn(CHECK, text, fix());
        }
        for exchange in exchanges {
            match dry_run_publish(visit, exchange, &plain).await? {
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
        if visit.requirements.has_intake
            && let Err(Close { code: 404, .. }) = dry_run_publish(visit, UNLISTED, &plain).await?
        {
            let text =
                format!("vhost {vhost:?}: whoever may write to x-delayed can reach every exchange");
            let fix = "# Run with --no-intake if nobody publishes there, or give xdelay's user write permission on its targets only";
            self.warn("exposure", text, [fix.into()]);
        }
        let mut foreign = Properties::default();
        foreign.set(Property::UserId, b"x-delayed.probe");
        if let Err(Close { code: 406, .. }) = dry_run_publish(visit, names::DEAD, &foreign).await? {
            let text = "without the impersonator tag, user_id arrives as x-delayed-user-id";
            self.ok(CHECK, format!("vhost {vhost:?}: {text}"));
        }
        Ok(())
    }
}

/// A publish that is rolled back.
async fn dry_run_publish(
    visit: &VhostConnection<'_>,
    exchange: &str,
    properties: &Properties<'_>,
) -> Result<Result<OwnedMethod, Close>, BrokerError> {
    let probe = DryRun::new(exchange.as_bytes(), b"", properties);
    let mut channel = visit.link.channel().await?;
    channel.call(methods::select_transactions()).await?;
    channel.publish(probe.publish_method(), &probe.properties, b"");
    split_refusal(channel.call(methods::roll_back()).await)
}

/// Declares a queue that no broker would create.
fn needs_configure(name: &str) -> OwnedMethod {
    let arguments = methods::table([("x-message-ttl", (-1).into())]);
    methods::declare_queue(name, |it| it.arguments = arguments)
}

/// Removes a binding that does not exist.
fn needs_write_and_read(name: &str) -> OwnedMethod {
    methods::unbind(name, name, "xdelay doctor")
}
