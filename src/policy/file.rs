//! Reads a file of policies, and brings the store in line with it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use serde_json::Value as Json;

use super::definition::Policy;
use super::lookup::Policies;
use crate::store::{Command, Store, StoredPolicy};

/// Returns the checked policies of a file. It holds an object with a policy under each name, or a
/// list of policies that have names, alone or as `xdelay policy list --json` writes it.
pub fn read(path: &Path) -> Result<Vec<Policy>> {
    let parsed = std::fs::read_to_string(path).map_err(Into::into);
    let parsed = parsed.and_then(|text| parse(&text));
    parsed.with_context(|| format!("cannot use the policies in {}", path.display()))
}

/// Stores the file's policies, and removes those that only an earlier version of the file had.
pub async fn apply(store: &Store, policies: &[Policy]) -> Result<()> {
    Policies::check_together(store.config(), policies.into()).map_err(|cause| anyhow!(cause))?;
    let mut stored = BTreeMap::from_iter(store.config().settings::<StoredPolicy>());
    let mut commands = Vec::new();
    for policy in policies {
        let wanted = policy.to_stored(true).map_err(|cause| anyhow!(cause))?;
        if stored.remove(&policy.name).as_ref() != Some(&wanted) {
            commands.push(Command::set(&policy.name, wanted));
        }
    }
    let removed = stored.iter().filter(|(_, it)| it.is_from_file);
    commands.extend(removed.map(|(name, _)| Command::clear::<StoredPolicy>(name)));
    if !commands.is_empty() {
        tracing::info!(changed = commands.len(), "applying the file of policies");
        store.submit(commands).await?;
    }
    Ok(())
}

fn parse(text: &str) -> Result<Vec<Policy>> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let mut json: Json = serde_json::from_str(text).context("it is not JSON")?;
    if json["policies"].is_array() {
        json = json["policies"].take();
    }
    let named: Vec<(String, Json)> = match json {
        Json::Array(items) => {
            let name = |item: &Json| item["name"].as_str().unwrap_or_default().to_owned();
            items.into_iter().map(|it| (name(&it), it)).collect()
        }
        Json::Object(by_name) => by_name.into_iter().collect(),
        _ => bail!("give an object with a policy under each name"),
    };
    let mut policies = Vec::new();
    for (name, json) in named {
        let refuse = |cause: String| anyhow!("the policy {name:?}: {cause}");
        let policy = Policy::from_json(json).map_err(refuse)?;
        let policy = Policy {
            name: name.trim().into(),
            ..policy
        };
        policy.check().map_err(refuse)?;
        policies.push(policy);
    }
    if let Some(name) = policies.iter().map(|it| &it.name).duplicates().next() {
        bail!("two policies have the name {name:?}");
    }
    Ok(policies)
}
