//! Finds a running sidecar's address and token, and calls its HTTP API.

use std::fmt::Display;
use std::io::{BufReader, Read};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ureq::http::Response;
use ureq::{Agent, Body, SendBody};

use super::common_flags::{DataDirArgs, FormatArgs};
use super::terminal::{escape_controls, format_table, with_head};
use super::token_flags::TokenArgs;
use crate::admin::filter::shown;
use crate::admin::view::Match;
use crate::http::token::{self, ADDRESS_FILE, TOKEN_FILE};
use crate::reloaded_files::SecretFile;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// This timeout runs from the end of a request to the start of its response.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);

pub type Parameters = [(&'static str, String)];

#[derive(clap::Args)]
pub struct ClientArgs {
    #[command(flatten)]
    pub format: FormatArgs,

    #[command(flatten)]
    sidecar: SidecarArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sidecar")]
#[command(mut_arg("data_dir", |it| it.help("The sidecar's data folder, where it leaves its address and token")))]
pub struct SidecarArgs {
    /// The sidecar's HTTP port [default: as noted in its data folder, or http://127.0.0.1:15680]
    #[arg(long, env = "XDELAY_URL")]
    url: Option<String>,

    #[command(flatten)]
    data_dir: DataDirArgs,

    /// This hidden flag lets a command find the sidecar by the sidecar's own XDELAY_HTTP_LISTEN.
    #[arg(long, env = "XDELAY_HTTP_LISTEN", hide = true)]
    http_listen: Option<String>,

    #[command(flatten)]
    token: TokenArgs,
}

pub struct ApiClient {
    agent: Agent,
    url: String,
    authorization: String,
}

impl ClientArgs {
    pub fn connect(&self) -> Result<ApiClient> {
        let data_dir = &self.sidecar.data_dir.path;
        let token = self
            .sidecar
            .token
            .source()
            .find(data_dir)?
            .with_context(|| {
                format!(
                    "there is no {}: give the sidecar's --data-dir, or set XDELAY_ADMIN_TOKEN",
                    data_dir.join(TOKEN_FILE).display()
                )
            })?;
        Ok(ApiClient {
            agent: http_client(),
            url: self.sidecar.url(),
            authorization: format!("Bearer {token}"),
        })
    }
}

impl SidecarArgs {
    pub fn url(&self) -> String {
        let given = |value: &Option<String>| {
            let value = value.as_deref()?.trim().trim_end_matches('/');
            (!value.is_empty()).then(|| value.to_owned())
        };
        let listener = given(&self.http_listen)
            .filter(|text| !text.ends_with(":0"))
            .map(|text| {
                text.parse()
                    .map_or(text, |it| token::local_address(it).to_string())
            });
        let address = given(&self.url)
            .or(listener)
            .or_else(|| {
                let file = SecretFile::read(&self.data_dir.path.join(ADDRESS_FILE)).ok()?;
                given(&Some(file.text().into()))
            })
            .unwrap_or("127.0.0.1:15680".into());
        match address.contains("://") {
            true => address,
            false => format!("http://{address}"),
        }
    }
}

impl ApiClient {
    pub fn get<T: DeserializeOwned>(&self, call: &str, query: &Parameters) -> Result<T> {
        parse(self.download(call, query)?)
    }

    pub fn post<T: DeserializeOwned>(&self, call: &str, query: &Parameters) -> Result<T> {
        self.upload(call, query, &mut std::io::empty())
    }

    pub fn put<T: DeserializeOwned>(&self, call: &str, body: &impl Serialize) -> Result<T> {
        let request = self.agent.put(self.url_of(call));
        parse(
            self.check(
                request
                    .header("authorization", &self.authorization)
                    .send_json(body),
            )?,
        )
    }

    pub fn delete<T: DeserializeOwned>(&self, call: &str) -> Result<T> {
        let request = self.agent.delete(self.url_of(call));
        parse(self.check(request.header("authorization", &self.authorization).call())?)
    }

    pub fn download(&self, call: &str, query: &Parameters) -> Result<impl Read + use<>> {
        let request = self.agent.get(self.url_of(call));
        let request = request.query_pairs(query.iter().cloned());
        self.check(request.header("authorization", &self.authorization).call())
    }

    pub fn upload<T: DeserializeOwned>(
        &self,
        call: &str,
        query: &Parameters,
        body: &mut dyn Read,
    ) -> Result<T> {
        let request = self.agent.post(self.url_of(call));
        let request = request.query_pairs(query.iter().cloned());
        let request = request.header("authorization", &self.authorization);
        parse(self.check(request.send(SendBody::from_reader(body)))?)
    }

    fn url_of(&self, call: &str) -> String {
        format!("{}/api/v1/{call}", self.url)
    }

    fn check(&self, response: Result<Response<Body>, ureq::Error>) -> Result<impl Read + use<>> {
        let url = &self.url;
        let mut response = response.map_err(|error| anyhow!(no_answer(url, error)))?;
        if response.status().is_success() {
            return Ok(response.into_body().into_reader());
        }
        let answer: serde_json::Value = response.body_mut().read_json().unwrap_or_default();
        let matches = Vec::<Match>::deserialize(&answer["matches"]).unwrap_or_default();
        match answer["error"].as_str() {
            Some(error) if matches.is_empty() => bail!("{}", escape_controls(error)),
            Some(error) => bail!(
                "{}\n{}",
                escape_controls(error),
                format_matches(matches).trim_end()
            ),
            None => bail!("{url} answered {}: is it xdelay?", response.status()),
        }
    }
}

/// The client follows neither a redirect nor the environment's proxy, which would get to see the token.
pub fn http_client() -> Agent {
    Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(RESPONSE_TIMEOUT))
        .build()
        .new_agent()
}

pub fn no_answer(url: &str, error: impl Display) -> String {
    format!(
        "no answer from {url} ({error}): start the sidecar with `xdelay run`, or give its --url"
    )
}

fn format_matches(matches: Vec<Match>) -> String {
    let head = ["DUE", "VHOST", "EXCHANGE", "ROUTING KEY", "RECEIPT"];
    let rows = matches.into_iter().map(|it| {
        let [due, receipt] = [it.due, it.receipt].map(|field| field.unwrap_or("-".into()));
        [due, it.vhost, shown(&it.exchange), it.routing_key, receipt]
    });
    format_table(with_head(head, rows))
}

fn parse<T: DeserializeOwned>(answer: impl Read) -> Result<T> {
    serde_json::from_reader(BufReader::new(answer))
        .context("the answer is unreadable: are the command and the sidecar the same version?")
}
