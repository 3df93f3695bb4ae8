//! This file opens lapin connections, for the commands whose messages xdelay makes itself.
//!
//! Users' messages never travel on such a connection, because lapin has to decode every property.

use lapin::tcp::{AsyncTcpStream, OwnedIdentity, OwnedTLSConfig};

use super::error::BrokerError;
use super::nodes::{Endpoint, Node};
use super::url::TlsFiles;
use crate::amqp::Close;
use crate::tls::read;

/// Connects to the first node that accepts the connection.
pub async fn connect_lapin(
    endpoint: &Endpoint,
    vhost: &str,
) -> Result<lapin::Connection, BrokerError> {
    endpoint.on_any_node(|node| connect(node, vhost)).await
}

async fn connect(node: &Node, vhost: &str) -> Result<lapin::Connection, BrokerError> {
    let config = tls_config(&node.url.files).map_err(|it| BrokerError::Lost(format!("{it:#}")))?;
    let tls_name = node.url.is_secure().then(|| node.server_name());
    let mut uri = node.url.uri.clone();
    uri.vhost = vhost.into();
    let connected = lapin::Connection::connector(
        uri,
        lapin::runtime::default_runtime().map_err(to_broker_error)?,
        async move |uri, runtime| {
            let addresses = runtime.to_socket_addrs((uri.authority.host, uri.authority.port));
            let socket = AsyncTcpStream::connect(&runtime, addresses).await?;
            Ok(match &tls_name {
                Some(name) => socket.into_tls(name, config.as_ref()).await?,
                None => socket,
            })
        },
        Default::default(),
    );
    connected.await.map_err(to_broker_error)
}

fn to_broker_error(error: lapin::Error) -> BrokerError {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(it) => BrokerError::ConnectionClosed(Close {
            code: it.get_id(),
            text: it.get_message().to_string(),
        }),
        _ => BrokerError::Lost(error.to_string()),
    }
}

fn tls_config(files: &TlsFiles) -> anyhow::Result<OwnedTLSConfig> {
    let identity = files.identity.as_ref().map(|(certificate, key)| {
        let (pem, key) = (read(certificate)?, read(key)?);
        anyhow::Ok(OwnedIdentity::PKCS8 { pem, key })
    });
    let authority = files.authority.as_deref().map(read).transpose()?;
    Ok(OwnedTLSConfig {
        identity: identity.transpose()?,
        cert_chain: authority.map(String::from_utf8).transpose()?,
    })
}
