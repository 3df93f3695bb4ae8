//! Finds the target that an operator means by the name of an exchange.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use tokio::time::timeout;

use super::error::{Error, ErrorKind, Result};
use super::filter::shown;
use crate::broker::{BrokerError, Connection, topology};
use crate::context::Context;
use crate::message::Target;
use crate::store::{Front, Mark, Pause, TargetFilter};

const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
const VHOSTS_AT_ONCE: usize = 16;

/// Finds the one exchange of this name that the store or the broker knows, in `vhost` if that is
/// given.
pub async fn existing(context: &Context, vhost: Option<String>, name: &str) -> Result<Target> {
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
            Err(error) => failure = Some(error),
        }
    }
    single_target(found, name)?.ok_or_else(|| {
        let place = match &selection.vhost {
            Some(vhost) => format!("the vhost {vhost:?}"),
            None => "any vhost that it serves".into(),
        };
        let text = format!("xdelay knows no exchange {:?} in {place}", shown(name));
        match failure {
            None => Error::new(ErrorKind::NotFound, text),
            Some(error) => Error::new(
                ErrorKind::Broker,
                format!("{text}, and could not ask the broker: {error}"),
            ),
        }
    })
}

/// Finds a target as [`existing`] does, but prefers an exchange that is paused, even if it no
/// longer exists.
pub async fn paused(context: &Context, vhost: Option<String>, name: &str) -> Result<Target> {
    let pauses = context.store.config().keys::<Pause>();
    let vhosts = pauses
        .filter(|target| target != Target::everything() && &*target.exchange == name)
        .map(|target| target.vhost)
        .filter(|paused| vhost.as_deref().is_none_or(|given| given == &**paused));
    match single_target(vhosts.collect(), name)? {
        Some(target) => Ok(target),
        None => existing(context, vhost, name).await,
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
    Err(Error::new(ErrorKind::Conflict, text))
}

/// Returns the vhosts of the selected targets that are known without the broker, which may be down.
async fn in_store(context: &Context, selection: &TargetFilter) -> Result<BTreeSet<Arc<str>>> {
    let pending = context.store.targets().await?.into_iter();
    let config = context.store.config();
    let defaults = context.served_vhosts().into_iter();
    let targets = pending
        .chain(config.keys::<Mark>().chain(config.keys::<Front>()))
        .chain(defaults.map(|vhost| Target::new(vhost, "")));
    let selected = targets.filter(|target| selection.matches(target));
    Ok(selected.map(|target| target.vhost).collect())
}

/// Asks the broker whether the exchange exists. The question gets its own connection, since an
/// alarm may block the connection that releases.
async fn is_on_broker(
    context: &Context,
    vhost: &str,
    name: &str,
) -> std::result::Result<bool, BrokerError> {
    let timed_out = |_| BrokerError::Lost("it did not answer in time".into());
    let open = Connection::open(&context.endpoint, vhost, "look-up");
    let connection = timeout(BROKER_TIMEOUT, open).await.map_err(timed_out)??;
    let ask = async { Ok(name.is_empty() || topology::has_exchange(&connection, name).await?) };
    let answer = timeout(BROKER_TIMEOUT, ask).await;
    connection.close().await;
    answer.map_err(timed_out)?
}
