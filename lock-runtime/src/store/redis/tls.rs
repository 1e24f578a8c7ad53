//! The certificates of a `rediss` URL.

use redis::{ConnectionAddr, ConnectionInfo, RedisResult};

use crate::store::{StoreError, StoreUrl};

#[derive(Clone)]
#[cfg_attr(not(feature = "tls"), expect(dead_code))]
pub(super) struct Tls {
    /// PEM. It replaces the system's roots.
    ca: Option<Vec<u8>>,
    /// The client's certificate and key, in PEM.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    pub fn from_url(url: &mut StoreUrl, wanted: bool) -> Result<Option<Self>, StoreError> {
        let files = ["tls_ca", "tls_cert", "tls_key"].map(|name| Some((name, url.take(name)?)));
        if !wanted {
            return match files.iter().flatten().next() {
                None => Ok(None),
                Some((name, _)) => Err(StoreError::misconfigured(format!(
                    "`{name}` needs TLS, so the scheme must start with `rediss`"
                ))),
            };
        }
        if cfg!(not(feature = "tls")) {
            return Err(StoreError::feature_is_off("tls"));
        }
        let [ca, certificate, key] = files.map(|file| file.map(read_pem).transpose());
        let identity = match (certificate?, key?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                return Err(StoreError::misconfigured(
                    "`tls_cert` and `tls_key` must be given together",
                ));
            }
        };
        Ok(Some(Self { ca: ca?, identity }))
    }

    pub fn client(
        &self,
        plain: ConnectionInfo,
        host: &str,
        port: u16,
    ) -> RedisResult<redis::Client> {
        let secured = plain.set_addr(ConnectionAddr::TcpTls {
            host: host.to_owned(),
            port,
            insecure: false,
            tls_params: None,
        });
        #[cfg(not(feature = "tls"))]
        return redis::Client::open(secured);
        #[cfg(feature = "tls")]
        {
            crate::store::crypto::ensure_provider();
            let Self { ca, identity } = self.clone();
            let client_tls = identity.map(|(client_cert, client_key)| redis::ClientTlsConfig {
                client_cert,
                client_key,
            });
            let certificates = redis::TlsCertificates {
                client_tls,
                root_cert: ca,
            };
            redis::Client::build_with_tls(secured, certificates)
        }
    }
}

/// The error does not quote the path, in case it is a key pasted in its place.
fn read_pem((name, path): (&str, String)) -> Result<Vec<u8>, StoreError> {
    let problem = match std::fs::read(path) {
        Ok(pem) if String::from_utf8_lossy(&pem).contains("-----BEGIN") => return Ok(pem),
        Ok(_) => "it is not PEM".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(StoreError::misconfigured(format!(
        "cannot read the file that `{name}` names: {problem}"
    )))
}
