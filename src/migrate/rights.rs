//! Checks that a sidecar is connected to the broker, with the permissions that the shim needs.

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::calls::RIGHTS;
use crate::doctor::fix_commands::set_permissions;
use crate::message::Target;
use crate::names;
use crate::rabbitmqctl::Rabbitmqctl;

#[derive(Deserialize, Serialize)]
struct Permission {
    vhost: String,
    kind: String,
    name: String,
    access: String,
}

#[derive(Deserialize)]
struct Answer {
    user: String,
    refused: Vec<Permission>,
}

/// Returns what keeps the sidecar process `instance` from serving these exchanges.
pub fn obstacles(broker: &Rabbitmqctl, instance: &str, targets: &[Target]) -> Result<Vec<String>> {
    let request = json!({"instance": instance, "permissions": needed(targets)});
    let (Some(Answer { user, refused }),) = broker.eval(&[RIGHTS.call("refused", request)])? else {
        return Ok(vec![
            "the xdelay that answered is not connected to this broker; check its --amqp-url, and this command's --url".into(),
        ]);
    };
    let describe = |it: Permission| {
        let (vhost, access, kind, name) = (&it.vhost, it.access, it.kind, it.name);
        let command = set_permissions(vhost, &user, &[]).pop().unwrap_or_default();
        format!(
            "in vhost {vhost:?}, xdelay's user {user:?} lacks the {access} permission on the {kind} {name:?}; \
             add it, or replace the user's patterns with `{command}`"
        )
    };
    let first_of_each_vhost = refused.into_iter().unique_by(|it| it.vhost.clone());
    Ok(first_of_each_vhost.map(describe).collect())
}

fn needed(targets: &[Target]) -> Vec<Permission> {
    let permission = |vhost: &str, kind: &str, name: &str, access: &str| Permission {
        vhost: vhost.into(),
        kind: kind.into(),
        name: name.into(),
        access: access.into(),
    };
    let vhosts = targets.iter().map(|it| &*it.vhost).unique();
    let own = itertools::iproduct!(
        vhosts,
        ["queue", "exchange"],
        names::FIXED_QUEUES.into_iter().chain([names::SHIM]),
        ["configure", "write", "read"]
    );
    let own = own.map(|(vhost, kind, name, access)| permission(vhost, kind, name, access));
    let release = |it: &Target| permission(&it.vhost, "exchange", &it.exchange, "write");
    own.chain(targets.iter().map(release)).collect()
}
