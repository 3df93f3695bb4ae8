//! Where the broker is: its nodes, and how to open a socket to one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use amq_protocol::uri::{AMQPScheme, AMQPUri};
use anyhow::{Context, ensure};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::either::Either;

use super::{Fault, Reloading};
use crate::amqp::Close;
use crate::tls::{self, certificates, private_key, read};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub type Stream = Either<TcpStream, Box<dyn Secured>>;

pub trait Secured: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Secured for T {}

/// PEM files.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// In place of the system's authorities.
    pub authority: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub struct Endpoint {
    /// Never empty. A node's `Display` shows its password.
    nodes: Vec<AMQPUri>,
    files: TlsFiles,
    tls: Option<Arc<Reloading<TlsConnector>>>,
    /// The node that answered last.
    preferred: AtomicUsize,
}

impl Endpoint {
    pub fn new(nodes: Vec<AMQPUri>, files: TlsFiles) -> anyhow::Result<Self> {
        ensure!(!nodes.is_empty(), "no broker is given: set --amqp-url");
        let secure = |node: &AMQPUri| node.scheme == AMQPScheme::AMQPS;
        ensure!(
            nodes.iter().all(secure) || (files.authority.is_none() && files.identity.is_none()),
            "TLS files are given, but a URL starts with amqp://: use amqps://"
        );
        let identity = files.identity.iter().flat_map(|(one, other)| [one, other]);
        let (paths, own) = (identity.chain(&files.authority).cloned(), files.clone());
        let reloading = || Reloading::new(paths.collect(), move || connector(&own));
        let tls = nodes.iter().any(secure).then(reloading);
        Ok(Self {
            tls: tls.transpose()?.map(Arc::new),
            nodes,
            files,
            preferred: AtomicUsize::new(0),
        })
    }

    /// Sets the heartbeat for each node whose URL has none.
    pub fn default_heartbeat(&mut self, seconds: u16) {
        for node in &mut self.nodes {
            node.query.heartbeat.get_or_insert(seconds);
        }
    }

    /// The vhost of the first URL. One that ends in a bare slash means the default, `/`.
    pub fn vhost(&self) -> &str {
        match &*self.nodes[0].vhost {
            "" => "/",
            vhost => vhost,
        }
    }

    pub fn nodes(&self) -> &[AMQPUri] {
        &self.nodes
    }

    pub fn has_client_certificate(&self) -> bool {
        self.files.identity.is_some()
    }

    /// The same, with no other node to move on to.
    pub fn only(&self, node: &AMQPUri) -> Self {
        Self {
            nodes: vec![node.clone()],
            files: self.files.clone(),
            tls: self.tls.clone(),
            preferred: AtomicUsize::new(0),
        }
    }

    /// Tries `attempt` on each node in turn, starting with the one that last worked.
    pub async fn on_any_node<'a, T, F: Future<Output = Result<T, Fault>>>(
        &'a self,
        attempt: impl Fn(&'a AMQPUri) -> F,
    ) -> Result<T, Fault> {
        let preferred = self.preferred.load(Ordering::Relaxed);
        let mut faults = Vec::new();
        for index in (preferred..self.nodes.len()).chain(0..preferred) {
            let node = &self.nodes[index];
            match on_node(node, attempt(node)).await {
                Ok(connected) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(connected);
                }
                Err(Fault::Lost(cause)) => faults.push(cause),
                Err(refusal) => return Err(refusal),
            }
        }
        Err(Fault::Lost(format!(
            "cannot reach the broker at {}: start it, or check --amqp-url",
            faults.join(", ")
        )))
    }

    /// A socket to `node`, with TLS if its URL says so.
    pub async fn dial(&self, node: &AMQPUri) -> Result<Stream, Fault> {
        let host = &node.authority.host;
        let socket = TcpStream::connect((&**host, node.authority.port)).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = self
            .tls
            .as_ref()
            .filter(|_| node.scheme == AMQPScheme::AMQPS)
        else {
            return Ok(Either::Left(socket));
        };
        let name = ServerName::try_from(host.clone()).map_err(std::io::Error::other)?;
        Ok(Either::Right(Box::new(
            tls.current().connect(name, socket).await?,
        )))
    }

    /// A typed client, for commands that only handle messages of their own making.
    pub async fn client(&self, vhost: &str) -> anyhow::Result<lapin::Connection> {
        let identity = self.files.identity.as_ref().map(|(certificate, key)| {
            let (pem, key) = (read(certificate)?, read(key)?);
            anyhow::Ok(OwnedIdentity::PKCS8 { pem, key })
        });
        let authority = self.files.authority.as_deref().map(read).transpose()?;
        let tls = OwnedTLSConfig {
            identity: identity.transpose()?,
            cert_chain: authority.map(String::from_utf8).transpose()?,
        };
        let connect = |node: &AMQPUri| {
            let (mut node, tls) = (node.clone(), tls.clone());
            node.vhost = vhost.into();
            async move {
                let lost = |error: lapin::Error| Fault::Lost(error.to_string());
                let runtime = lapin::runtime::default_runtime().map_err(lost)?;
                lapin::Connection::connect_uri_with_config(node, Default::default(), tls, runtime)
                    .await
                    .map_err(|error| match error.kind() {
                        lapin::ErrorKind::ProtocolError(it) => Fault::Connection(Close {
                            code: it.get_id(),
                            text: it.get_message().to_string(),
                        }),
                        _ => lost(error),
                    })
            }
        };
        Ok(self.on_any_node(connect).await?)
    }
}

/// Runs an attempt to connect to `node` within its timeout. A failure that another node might not
/// share comes out as [`Fault::Lost`], with the node's address.
pub async fn on_node<T>(
    node: &AMQPUri,
    attempt: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let patience = node.query.connection_timeout().unwrap_or(CONNECT_TIMEOUT);
    let cause = match tokio::time::timeout(patience, attempt).await {
        Err(_) => "no answer in time".into(),
        Ok(Err(Fault::Lost(cause))) => cause,
        Ok(Err(Fault::Connection(close))) if is_about_one_node(&close) => close.to_string(),
        Ok(outcome) => return outcome,
    };
    let (host, port) = (&node.authority.host, node.authority.port);
    Err(Fault::Lost(format!("{host}:{port} ({cause})")))
}

/// Whether a node refused a connection because it is shutting down, broken or full. Any other refusal
/// would be the same everywhere. Only its text tells a full node from a full vhost or a missing right.
pub fn is_about_one_node(close: &Close) -> bool {
    const FULL: &str = "NOT_ALLOWED - connection refused: node connection limit";
    matches!(close.code, 320 | 541) || close.text.starts_with(FULL)
}

fn connector(files: &TlsFiles) -> anyhow::Result<TlsConnector> {
    let roots = tls::authorities(files.authority.as_deref())?;
    let config = tls::client()?.with_root_certificates(roots);
    let config = match &files.identity {
        None => config.with_no_client_auth(),
        Some((certificate, key)) => config
            .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
            .context("--amqp-key-file is not the key of --amqp-cert-file")?,
    };
    Ok(Arc::new(config).into())
}
