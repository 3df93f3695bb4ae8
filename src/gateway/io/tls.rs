//! Configures TLS for the gateway's clients, from files that may be replaced while the gateway
//! runs.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::reloaded_files::Reloading;
use crate::tls::{certificates, private_key, tls_provider};

/// These paths name the PEM files that the gateway's TLS is configured from.
#[derive(Clone, Debug)]
pub struct TlsPaths {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If this file is given, each client needs a certificate from one of the authorities in it.
    pub client_authority: Option<PathBuf>,
}

pub type Tls = Reloading<TlsAcceptor>;

impl TlsPaths {
    pub fn load(self) -> anyhow::Result<Tls> {
        let files = [&self.certificate, &self.key].into_iter();
        let files = files.chain(&self.client_authority).cloned().collect();
        Reloading::new(files, move || self.acceptor())
    }

    fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let provider = Arc::new(tls_provider());
        let verifier = match &self.client_authority {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(path)?);
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .build()
                    .context("--gateway-client-ca-file has no usable authority")?
            }
        };
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&self.certificate)?, private_key(&self.key)?)
            .context("--gateway-key-file is not the key of --gateway-cert-file")?;
        Ok(Arc::new(config).into())
    }
}
