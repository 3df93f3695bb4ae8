//! This file configures TLS to the database, with libpq's three levels of verification.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use crate::tls;

/// This enum says how much of the server's certificate is verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    Nothing,
    Authority,
    /// Both the authority and the host's name are verified.
    Name,
}

#[derive(Clone, Default, PartialEq)]
pub struct Files {
    pub authority: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

pub fn config(files: &Files, check: Verification) -> anyhow::Result<ClientConfig> {
    let roots = || tls::authorities(files.authority.as_deref());
    let builder = tls::client_config_builder()?;
    let algorithms = builder.crypto_provider().signature_verification_algorithms;
    let builder = if check == Verification::Name {
        builder.with_root_certificates(roots()?)
    } else {
        let roots = (check == Verification::Authority).then(roots).transpose()?;
        let verifier = Arc::new(AnyHostVerifier { roots, algorithms });
        builder
            .dangerous()
            .with_custom_certificate_verifier(verifier)
    };
    let mut config = match (&files.certificate, &files.key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(certificate), Some(key)) => builder
            .with_client_auth_cert(tls::certificates(certificate)?, tls::private_key(key)?)
            .context("sslkey is not the key of sslcert")?,
        _ => bail!("give sslcert and sslkey together"),
    };
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok(config)
}

/// This verifier accepts a certificate for any host. Without `roots`, it also accepts any issuer.
#[derive(Debug)]
struct AnyHostVerifier {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyHostVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let (certificate, algorithms) = (certificate.try_into()?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&certificate, roots, chain, now, algorithms)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?;
        let mapping = self.algorithms.mapping.iter();
        let mut algorithms = mapping
            .filter(|(scheme, _)| *scheme == signature.scheme)
            .flat_map(|(_, algorithms)| *algorithms);
        let (key, signature) = (key.subject_public_key.raw_bytes(), signature.signature());
        match algorithms.any(|it| it.verify_signature(key, message, signature).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Extracts the key without rustls, which cannot read the certificates of X.509 version 1 that the
/// commands in PostgreSQL's manual make.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoOwned, Error> {
    let parsed = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate.subject_public_key_info)
}
