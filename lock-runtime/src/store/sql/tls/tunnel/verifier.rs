//! The rustls configuration for a pinned CA.

use std::error::Error;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::store::StoreError;
use crate::store::crypto::ensure_provider;
use crate::store::sql::tls::{TlsMode, TlsOptions};

type Fallible<T> = Result<T, Box<dyn Error>>;

pub(super) fn client_config(ca: &str, options: &TlsOptions) -> Result<ClientConfig, StoreError> {
    let unusable =
        |what, error| StoreError::misconfigured(format!("cannot use the {what}: {error}"));
    ensure_provider();
    let provider = CryptoProvider::get_default().expect("it was just installed");
    let verifier = trusting(ca, provider).map_err(|error| unusable("CA file", error))?;
    let config = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(StoreError::misconfigured)?;
    let config = match options.mode {
        Some(TlsMode::VerifyCa) => config
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyName(verifier))),
        _ => config.with_webpki_verifier(verifier),
    };
    let identify = || -> Fallible<_> {
        match (&options.certificate, &options.key) {
            (None, None) => Ok(config.with_no_client_auth()),
            (Some(certificate), Some(key)) => {
                let key = PrivateKeyDer::from_pem_slice(&read_pem(key)?)?;
                Ok(config.with_client_auth_cert(certificates(certificate)?, key)?)
            }
            _ => Err("give both its file and its key's".into()),
        }
    };
    identify().map_err(|error| unusable("client certificate", error))
}

fn trusting(ca: &str, provider: &Arc<CryptoProvider>) -> Fallible<Arc<WebPkiServerVerifier>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(ca)? {
        roots.add(certificate)?;
    }
    Ok(WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?)
}

fn certificates(source: &str) -> Fallible<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(&read_pem(source)?).collect::<Result<_, _>>()?;
    if found.is_empty() {
        return Err("it has no certificate in PEM form".into());
    }
    Ok(found)
}

/// sqlx lets the `PGSSL*` variables hold the text itself in place of a path.
fn read_pem(source: &str) -> std::io::Result<Vec<u8>> {
    if source.trim_start().starts_with("-----BEGIN") {
        return Ok(source.into());
    }
    std::fs::read(source)
}

/// For `verify-ca`: checks a certificate's chain, but not whom it names.
#[derive(Debug)]
struct AnyName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // rustls checks the name last, so the chain has passed by then.
        match self
            .0
            .verify_server_cert(certificate, chain, name, ocsp, now)
        {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
