//! This file loads certificates and keys, and chooses the ciphers, for every connection that uses
//! TLS.

use std::fs;
use std::path::Path;

use anyhow::Context;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds quickly"
)]
pub fn tls_provider() -> CryptoProvider {
    ring::default_provider()
}

pub fn client_config_builder() -> anyhow::Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    let builder = ClientConfig::builder_with_provider(tls_provider().into());
    Ok(builder.with_safe_default_protocol_versions()?)
}

/// Returns the certificate authorities in the file at `path`, or the system's if no path is given.
pub fn authorities(path: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted_certificates(path)?);
    Ok(roots)
}

/// Returns the settings for an HTTP client that trusts the same authorities as [`authorities`].
pub fn http_config(path: Option<&Path>) -> anyhow::Result<TlsConfig> {
    let trusted = trusted_certificates(path)?;
    let roots = trusted
        .iter()
        .map(|it| Certificate::from_der(it).to_owned());
    let roots = RootCerts::from(roots);
    Ok(TlsConfig::builder().root_certs(roots).build())
}

fn trusted_certificates(path: Option<&Path>) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    match path {
        Some(path) => certificates(path),
        None => Ok(rustls_native_certs::load_native_certs().certs),
    }
}

pub fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .with_context(|| format!("{} has no certificate: give a PEM file", path.display()))
}

pub fn private_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(&read(path)?).ok();
    key.with_context(|| {
        format!(
            "{} has no private key: give an unencrypted PEM file",
            path.display()
        )
    })
}

pub fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
