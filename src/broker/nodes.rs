//! This file lists the broker's nodes, chooses among them, and opens a socket to one.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use amq_protocol::uri::{AMQPUri, AMQPUserInfo, SASLMechanism};
use anyhow::{Context, ensure};
use bytes::Bytes;
use itertools::Itertools;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::either::Either;

use super::{BrokerError, TlsFiles, Url};
use crate::amqp::{Close, methods};
use crate::reloaded_files::{Reloading, SecretFile};
use crate::tls::{self, certificates, private_key};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub type Stream = Either<TcpStream, Box<dyn TlsStream>>;

pub trait TlsStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> TlsStream for T {}

pub struct Endpoint {
    /// This list is never empty.
    nodes: Vec<Node>,
    /// This is the index of the node that last accepted a connection.
    preferred: AtomicUsize,
}

/// A `Node` is one node of the broker, and dereferences to its URL. That URL keeps the login that
/// the sidecar started with, and `login` has the current one.
#[derive(Clone)]
pub struct Node {
    pub(super) url: Url,
    pub(super) login: Reloading<AMQPUserInfo>,
    tls: Option<Reloading<TlsConnector>>,
}

impl Endpoint {
    pub fn new(urls: Vec<Url>, files: TlsFiles) -> anyhow::Result<Self> {
        Self::build(urls, &files, None)
    }

    /// Reads the URLs from a file. Each new connection logs in with the user and password that the
    /// file holds at that time.
    pub fn from_file(file: &SecretFile, files: TlsFiles) -> anyhow::Result<Self> {
        Self::build(Url::parse_list(file.text())?, &files, Some(file))
    }

    fn build(urls: Vec<Url>, files: &TlsFiles, file: Option<&SecretFile>) -> anyhow::Result<Self> {
        ensure!(!urls.is_empty(), "no broker is given: set --amqp-url");
        ensure!(
            urls.iter().all(Url::is_secure) || *files == TlsFiles::default(),
            "TLS files are given, but a URL starts with amqp://: use amqps://"
        );
        let nodes = urls.into_iter().map(|url| Node::new(url, files, file));
        Ok(Self {
            nodes: nodes.try_collect()?,
            preferred: AtomicUsize::new(0),
        })
    }

    /// Returns a warning for each URL parameter that has no effect.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.nodes.iter().flat_map(|it| &it.url.warnings).unique()
    }

    /// Sets the heartbeat for each node whose URL has none.
    pub fn set_default_heartbeat(&mut self, seconds: u16) {
        for node in &mut self.nodes {
            node.url.uri.query.heartbeat.get_or_insert(seconds);
        }
    }

    /// Returns the vhost of the first URL. A URL that ends in a bare slash means the default vhost,
    /// `/`.
    pub fn vhost(&self) -> &str {
        match &*self.nodes[0].vhost {
            "" => "/",
            vhost => vhost,
        }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn has_client_certificate(&self) -> bool {
        self.nodes.iter().any(|it| it.url.files.identity.is_some())
    }

    /// Returns an endpoint that connects only to `node`.
    pub fn with_only_node(&self, node: &Node) -> Self {
        Self {
            nodes: vec![node.clone()],
            preferred: AtomicUsize::new(0),
        }
    }

    /// Tries `attempt` on each node in turn, starting with the one that last worked.
    pub async fn on_any_node<'a, T, F: Future<Output = Result<T, BrokerError>>>(
        &'a self,
        attempt: impl Fn(&'a Node) -> F,
    ) -> Result<T, BrokerError> {
        let preferred = self.preferred.load(Ordering::Relaxed);
        let mut causes = Vec::new();
        for index in (preferred..self.nodes.len()).chain(0..preferred) {
            let node = &self.nodes[index];
            match try_node(node, attempt(node)).await {
                Ok(connected) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(connected);
                }
                Err(BrokerError::Lost(cause)) => causes.push(cause),
                Err(refusal) => return Err(refusal),
            }
        }
        Err(BrokerError::Lost(format!(
            "cannot reach the broker at {}: start it, or check --amqp-url",
            causes.join(", ")
        )))
    }
}

impl Node {
    fn new(mut url: Url, flags: &TlsFiles, file: Option<&SecretFile>) -> anyhow::Result<Self> {
        let (first, given) = (url.uri.authority.userinfo.clone(), url.clone());
        let login = Reloading::secret(first, file, move |_, text| given.login_in(text));
        url.override_tls_files(flags);
        let files = url.files.clone();
        let identity = files.identity.iter().flat_map(|(one, other)| [one, other]);
        let paths = identity.chain(&files.authority).cloned().collect();
        let reloading = || Reloading::new(paths, move || connector(&files));
        let tls = url.is_secure().then(reloading).transpose()?;
        Ok(Self { url, login, tls })
    }

    pub fn current_login(&self) -> AMQPUserInfo {
        self.login.current()
    }

    pub fn is_secure(&self) -> bool {
        self.url.is_secure()
    }

    /// Opens a socket to the node, with TLS if the URL asks for it.
    pub async fn dial(&self) -> Result<Stream, BrokerError> {
        let socket = TcpStream::connect((&*self.authority.host, self.authority.port)).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return Ok(Either::Left(socket));
        };
        let name = ServerName::try_from(self.server_name()).map_err(std::io::Error::other)?;
        Ok(Either::Right(Box::new(
            tls.current().connect(name, socket).await?,
        )))
    }

    pub(super) fn server_name(&self) -> String {
        self.url
            .server_name
            .clone()
            .unwrap_or_else(|| self.authority.host.clone())
    }

    /// Returns the name of the URL's SASL mechanism, and the response that logs `login` in with it.
    pub(super) fn sasl_response(&self, login: &AMQPUserInfo) -> (&'static str, Bytes) {
        let (user, password) = (login.username.as_str(), login.password.as_str());
        let mechanism = self.query.auth_mechanism.unwrap_or_default();
        let response = match mechanism {
            SASLMechanism::Plain => format!("\0{user}\0{password}").into(),
            SASLMechanism::AMQPlain => {
                methods::table([("LOGIN", user.into()), ("PASSWORD", password.into())])
            }
            SASLMechanism::RabbitCrDemo => user.to_owned().into(),
            SASLMechanism::Anonymous | SASLMechanism::External => Bytes::new(),
        };
        (mechanism.name(), response)
    }
}

impl Deref for Node {
    type Target = AMQPUri;

    fn deref(&self) -> &AMQPUri {
        &self.url.uri
    }
}

/// Runs an attempt to connect to `node` within the node's timeout. A failure that another node
/// might not have becomes a [`BrokerError::Lost`] that names the node's address.
pub async fn try_node<T>(
    node: &AMQPUri,
    attempt: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    let limit = node.query.connection_timeout().unwrap_or(CONNECT_TIMEOUT);
    let cause = match tokio::time::timeout(limit, attempt).await {
        Err(_) => "no answer in time".into(),
        Ok(Err(BrokerError::Lost(cause))) => cause,
        Ok(Err(BrokerError::ConnectionClosed(close))) if is_node_specific(&close) => {
            close.to_string()
        }
        Ok(outcome) => return outcome,
    };
    let (host, port) = (&node.authority.host, node.authority.port);
    Err(BrokerError::Lost(format!("{host}:{port} ({cause})")))
}

/// Returns true if a node refused a connection because that node is shutting down, broken or full.
/// Every node would give any other refusal. Only the reply text tells a full node from a full vhost
/// or a missing permission.
pub fn is_node_specific(close: &Close) -> bool {
    const FULL: &str = "NOT_ALLOWED - connection refused: node connection limit";
    matches!(close.code, 320 | 541) || close.text.starts_with(FULL)
}

fn connector(files: &TlsFiles) -> anyhow::Result<TlsConnector> {
    let roots = tls::authorities(files.authority.as_deref())?;
    let config = tls::client_config_builder()?.with_root_certificates(roots);
    let config = match &files.identity {
        None => config.with_no_client_auth(),
        Some((certificate, key)) => config
            .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
            .context("--amqp-key-file (keyfile) is not the key of --amqp-cert-file (certfile)")?,
    };
    Ok(Arc::new(config).into())
}
