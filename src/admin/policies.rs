//! Sets, lists and deletes policies.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::Admin;
use super::error::{Error, ErrorKind, Result};
use crate::policy::{Policies, Policy};
use crate::store::{Command, StoredPolicy};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PolicyListing {
    pub policies: Vec<Policy>,
}

impl Admin {
    pub fn policies(&self) -> PolicyListing {
        let policies = Policies::stored(self.context.store.config());
        PolicyListing { policies }
    }

    pub fn policy(&self, name: &str) -> Result<Policy> {
        let name = name.trim().to_owned();
        let stored = self.context.store.config().setting::<StoredPolicy>(&name);
        let policy = stored.and_then(|it| Policy::from_stored(name.clone(), &it));
        policy
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no policy {name:?}")))
    }

    /// Stores a policy in place of the one with its name. It is in force when this returns.
    pub async fn set_policy(&self, name: &str, policy: Policy) -> Result<Policy> {
        let name = name.trim().to_owned();
        let policy = Policy { name, ..policy };
        let stored = policy.to_stored(false).map_err(Error::invalid)?;
        let (store, added) = (self.context.store.clone(), vec![policy.clone()]);
        let check = move || Policies::check_together(store.config(), added);
        let checked = tokio::task::spawn_blocking(check).await;
        let checked = checked.map_err(|error| Error::new(ErrorKind::Unavailable, error))?;
        checked.map_err(Error::invalid)?;
        self.change_policy(policy, Some(stored), "set-policy").await
    }

    /// Deletes a policy, and returns it.
    pub async fn delete_policy(&self, name: &str) -> Result<Policy> {
        self.change_policy(self.policy(name)?, None, "delete-policy")
            .await
    }

    async fn change_policy(
        &self,
        policy: Policy,
        stored: Option<StoredPolicy>,
        act: &'static str,
    ) -> Result<Policy> {
        let change = |admin: Self| async move {
            let command = Command::set_or_clear(&policy.name, stored);
            admin.context.store.submit(vec![command]).await?;
            tracing::info!(act, policy = policy.name, "an operator changed a policy");
            let _ = admin.context.quotas.refresh().await;
            Ok(policy)
        };
        self.run_to_completion(change).await
    }
}
