//! Makes GET requests to the management API, and says why one has failed.

use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_rustls::rustls;
use ureq::Agent;

use super::address::{Address, Login};
use super::listing::{Exchange, Listing};
use crate::broker::{Endpoint, Node};
use crate::message::Target;
use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// A gateway client waits for the answer about one exchange.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_BYTES_MAX: u64 = 256 << 20;
const EXCHANGE_QUERY: &str =
    "disable_stats=true&columns=vhost,name,type,auto_delete,arguments.x-delayed-type";

#[derive(Clone)]
pub struct Api {
    agent: Agent,
    address: Arc<Address>,
    /// This node's current login is used if the address has none.
    node: Node,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {url}: {cause}")]
pub struct ApiError {
    url: String,
    pub cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("it refuses the user {0:?}: check the password, and give the user the tag management")]
    Refused(String),
    #[error("no answer in time")]
    Timeout,
    #[error("it redirects, which xdelay does not follow: give the final address")]
    Redirect,
    #[error("it answers {0}: check the port and the path of --management-url")]
    Status(u16),
    #[error("the answer is not RabbitMQ's: check the port and the path of --management-url")]
    Foreign,
    #[error("the answer is larger than {} MiB", ANSWER_BYTES_MAX >> 20)]
    TooLarge,
    #[error("{0}: check its name, and give its authority with --management-ca-file")]
    Untrusted(String),
    #[error("{0}: check --management-url, and that the plugin rabbitmq_management is enabled")]
    NoAnswer(String),
}

impl Api {
    /// For https, the authorities in the file `authority` replace the system's.
    pub fn new(url: &str, authority: Option<&Path>, broker: &Endpoint) -> anyhow::Result<Self> {
        let address = Address::parse(url).context("--management-url is not usable")?;
        // The agent follows neither a redirect nor the environment's proxy, which would get to see
        // the password.
        let agent = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0)
            .tls_config(tls::http_config(authority)?)
            .timeout_connect(Some(CONNECT_TIMEOUT));
        Ok(Self {
            agent: agent.build().new_agent(),
            address: address.into(),
            node: broker.nodes()[0].clone(),
        })
    }

    pub fn base(&self) -> &str {
        &self.address.base
    }

    pub fn user(&self) -> String {
        self.login().user
    }

    /// Returns a warning if the API gets a password in clear that AMQP sends only by TLS.
    pub fn warning(&self) -> Option<&'static str> {
        let is_exposed = self.address.login.is_none()
            && self.node.is_secure()
            && self.base().starts_with("http:");
        is_exposed.then_some(
            "--management-url gets the password of --amqp-url without TLS: use https://, or give it a login of its own",
        )
    }

    /// The tag `management` is enough for these lists. The broker's definitions would take the tag
    /// `administrator`, and hold every user's password hash.
    pub async fn list(&self) -> Result<Listing, ApiError> {
        let list = async |path| self.get::<Vec<Value>>(path, "", LIST_TIMEOUT).await;
        let exchanges = self.get("exchanges", EXCHANGE_QUERY, LIST_TIMEOUT).await?;
        let policies = list("policies").await?;
        let operator_policies = list("operator-policies").await?;
        Ok(Listing::new(exchanges, policies, operator_policies))
    }

    /// Returns the exchange as it is now, or `None` if the API shows no such exchange.
    pub async fn exchange(&self, target: &Target) -> Result<Option<Exchange>, ApiError> {
        let [vhost, name] =
            [&target.vhost, &target.exchange].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
        let path = format!("exchanges/{vhost}/{name}");
        let answer = self.get(&path, EXCHANGE_QUERY, EXCHANGE_TIMEOUT).await;
        answer.or_else(|error| match error.cause {
            Cause::Status(404) => Ok(None),
            _ => Err(error),
        })
    }

    async fn get<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
        query: &str,
        timeout: Duration,
    ) -> Result<T, ApiError> {
        let (url, login) = (format!("{}/{path}", self.base()), self.login());
        let request = self.agent.get(format!("{url}?{query}"));
        let request = request.header("authorization", login.authorization());
        let request = request.config().timeout_global(Some(timeout)).build();
        let call = move || {
            let response = request.call()?;
            match response.status().as_u16() {
                200 => {}
                300..=399 => return Err(Cause::Redirect),
                401 | 403 => return Err(Cause::Refused(login.user)),
                status => return Err(Cause::Status(status)),
            }
            let body = response.into_body().into_with_config();
            let reader = BufReader::new(body.limit(ANSWER_BYTES_MAX).reader());
            serde_json::from_reader(reader).map_err(|error| match error.is_io() {
                true => ureq::Error::from(std::io::Error::from(error)).into(),
                false => Cause::Foreign,
            })
        };
        let outcome = tokio::task::spawn_blocking(call).await;
        let outcome = outcome.unwrap_or_else(|error| Err(Cause::NoAnswer(error.to_string())));
        outcome.map_err(|cause| ApiError { url, cause })
    }

    fn login(&self) -> Login {
        self.address.login.clone().unwrap_or_else(|| {
            let login = self.node.current_login();
            Login {
                user: login.username,
                password: login.password,
            }
        })
    }
}

impl From<ureq::Error> for Cause {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::Timeout,
            ureq::Error::Protocol(_) => Self::Foreign,
            ureq::Error::BodyExceedsLimit(_) => Self::TooLarge,
            ureq::Error::Io(error) if is_about_certificate(&error) => {
                Self::Untrusted(error.to_string())
            }
            error => Self::NoAnswer(error.to_string()),
        }
    }
}

fn is_about_certificate(error: &std::io::Error) -> bool {
    let cause = error.get_ref().and_then(|it| it.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}
