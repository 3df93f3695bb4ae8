//! Pauses and resumes releases, to one exchange or to all.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::Admin;
use super::error::{Error, ErrorKind, Result};
use super::find_target;
use super::status::Status;
use crate::message::Target;
use crate::store::{Command, Pause};

/// An operator may name an exchange without its vhost.
pub struct NamedExchange {
    pub vhost: Option<String>,
    pub name: String,
}

/// A pause or a resume answers with the sidecar's new status.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct PauseReport {
    /// If the call named an exchange, the exchange was found in this vhost.
    pub vhost: Option<String>,
    #[serde(flatten)]
    pub status: Status,
}

impl Admin {
    /// Holds back releases to one exchange, or with `None` to all.
    pub async fn pause(&self, exchange: Option<NamedExchange>) -> Result<PauseReport> {
        let target = match exchange {
            Some(it) => Some(find_target::existing(&self.context, it.vhost, &it.name).await?),
            None => None,
        };
        let command = Command::set(target.as_ref().unwrap_or(Target::everything()), Pause);
        self.context.store.submit(vec![command]).await?;
        self.report_pause("pause", target, "an operator paused releases")
            .await
    }

    /// Ends the pause of one exchange, or with `None` every pause.
    pub async fn resume(&self, exchange: Option<NamedExchange>) -> Result<PauseReport> {
        let target = match exchange {
            Some(it) => Some(find_target::paused(&self.context, it.vhost, &it.name).await?),
            None => None,
        };
        let mut paused: Vec<_> = self.context.store.config().keys::<Pause>().collect();
        if let Some(target) = &target {
            if paused.contains(Target::everything()) {
                let text = "all releases are paused: resume them all, by naming no exchange";
                return Err(Error::new(ErrorKind::Conflict, text));
            }
            paused = vec![target.clone()];
        }
        let commands = paused.iter().map(Command::clear::<Pause>).collect();
        self.context.store.submit(commands).await?;
        self.report_pause("resume", target, "an operator resumed releases")
            .await
    }

    async fn report_pause(
        &self,
        act: &str,
        target: Option<Target>,
        text: &str,
    ) -> Result<PauseReport> {
        let (vhost, exchange) = target
            .as_ref()
            .map(|it| (&*it.vhost, &*it.exchange))
            .unzip();
        tracing::info!(act, vhost, exchange, "{text}");
        Ok(PauseReport {
            vhost: vhost.map(String::from),
            status: self.status().await?,
        })
    }
}
