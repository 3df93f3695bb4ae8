//! Finding the vhost of an exchange that an operator names.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use tokio::time::timeout;

use super::error::{Error, Result};
use super::filter::shown;
use crate::broker::{BrokerError, Connection, topology};
use crate::context::Context;
use crate::message::Target;
use crate::store::{SettingKind, TargetFilter};

const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
const VHOSTS_AT_ONCE: usize = 16;

/// The one exchange of this name that the store or the broker knows, in `vhost` if that is given.
pub async fn exchange(context: &Context, vhost: Option<String>, name: &str) -> Result<Target> {
    let selection = TargetFilter {
        vhost: vhost.clone(),
        exchange: Some(name.into()),
    };
    let mut found = in_store(context, &selection).await?;
    let mut others = vhost.map_or_else(|| context.served_vhosts(), |it| vec![it.into()]);
    others.retain(|vhost| !found.contains(vhost));
    let answers = stream::iter(others)
        .map(|vhost| async move { (is_on_broker(context, &vhost, name).await, vhost) });
    let answers: Vec<_> = answers.buffered(VHOSTS_AT_ONCE).collect().await;
    let mut failure = None;
    for (answer, vhost) in answers {
        match answer {
            Ok(exists) => found.extend(exists.then_some(vhost)),
            Err(fault) => failure = Some(fault),
        }
    }
    single_target(found, name)?.ok_or_else(|| {
        let place = match &selection.vhost {
            Some(vhost) => format!("the vhost {vhost:?}"),
            None => "any vhost that it serves".into(),
        };
        let text = format!("xdelay knows no exchange {:?} in {place}", shown(name));
        match failure {
            None => Error::new(StatusCode::NOT_FOUND, text),
            Some(fault) => Error::new(
                StatusCode::BAD_GATEWAY,
                format!("{text}, and could not ask the broker: {fault}"),
            ),
        }
    })
}

/// As [`exchange`], but an exchange that is paused comes first, whether it exists or not.
pub async fn paused(context: &Context, vhost: Option<String>, name: &str) -> Result<Target> {
    let pauses = context.store.config().all(SettingKind::Pause).into_iter();
    let vhosts = pauses
        .map(|(target, _)| target)
        .filter(|target| target != Target::everything() && &*target.exchange == name)
        .map(|target| target.vhost)
        .filter(|paused| vhost.as_deref().is_none_or(|given| given == &**paused));
    match single_target(vhosts.collect(), name)? {
        Some(target) => Ok(target),
        None => exchange(context, vhost, name).await,
    }
}

fn single_target(mut vhosts: BTreeSet<Arc<str>>, name: &str) -> Result<Option<Target>> {
    if vhosts.len() <= 1 {
        return Ok(vhosts.pop_first().map(|vhost| Target::new(vhost, name)));
    }
    let vhosts = vhosts.iter().map(|vhost| format!("{vhost:?}")).join(", ");
    let name = shown(name);
    let text = format!(
        "the exchange {name:?} is in the vhosts {vhosts}: name one with --vhost (in the API, vhost)"
    );
    Err(Error::new(StatusCode::CONFLICT, text))
}

/// The vhosts of the selected targets that are known without the broker, which may be down.
async fn in_store(context: &Context, selection: &TargetFilter) -> Result<BTreeSet<Arc<str>>> {
    let pending = context.store.targets().await?.into_iter();
    let declared = [SettingKind::Mark, SettingKind::Front].map(|it| context.store.config().all(it));
    let defaults = context.served_vhosts().into_iter();
    let targets = pending
        .chain(declared.into_iter().flatten().map(|(target, _)| target))
        .chain(defaults.map(|vhost| Target::new(vhost, "")));
    let selected = targets.filter(|target| selection.matches(target));
    Ok(selected.map(|target| target.vhost).collect())
}

/// Asks on a connection of its own, since an alarm may block the one that releases.
async fn is_on_broker(
    context: &Context,
    vhost: &str,
    name: &str,
) -> std::result::Result<bool, BrokerError> {
    let silence = |_| BrokerError::Lost("it did not answer in time".into());
    let open = Connection::open(&context.endpoint, vhost, "look-up");
    let link = timeout(BROKER_TIMEOUT, open).await.map_err(silence)??;
    let ask = async { Ok(name.is_empty() || topology::has_exchange(&link, name).await?) };
    let answer = timeout(BROKER_TIMEOUT, ask).await;
    link.close().await;
    answer.map_err(silence)?
}
