//! The `[tls]` table: the gateway's certificate, and the authorities that it trusts.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{RootCertStore, ServerConfig};
use serde::Deserialize;

use super::Outside;
use super::build::NOT_UTF8;
use super::error::BuildError;
use super::located::Located;
use super::raw::Text;
use super::read::parse_optional;

#[derive(Debug, Default)]
pub struct Tls {
    /// The TLS settings of the clients' port, or `None` for plain HTTP.
    pub server: Option<Arc<ServerConfig>>,
    /// The admin port uses `server` too.
    pub admin: bool,
    /// The authorities that are trusted besides the system's, for backends and the collector.
    pub trust: Vec<CertificateDer<'static>>,
    pub(super) chain: Vec<CertificateDer<'static>>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawTls {
    /// A PEM file with the certificate chain for the clients' port.
    certificate: Option<Text>,
    /// A PEM file with the certificate's private key.
    key: Option<Text>,
    /// Whether the admin port uses the certificate too.
    #[cfg_attr(test, schemars(extend("default" = false)))]
    admin: Option<Located<bool>>,
    /// A PEM file of authorities to trust besides the system's, for engines and the collector.
    trust: Option<Text>,
}

impl Tls {
    /// Returns a message if the gateway's certificate has expired.
    pub fn expired(&self, now: Timestamp) -> Option<String> {
        let (_, certificate) = x509_parser::parse_x509_certificate(self.chain.first()?).ok()?;
        let end = Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?;
        (end < now).then(|| format!("tls.certificate expired at {end}, so clients would refuse it"))
    }

    pub fn crypto() -> Arc<CryptoProvider> {
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum algorithms, but builds with a C compiler alone"
        )]
        Arc::new(rustls::crypto::ring::default_provider())
    }
}

impl RawTls {
    pub fn build(&self, outside: &Outside) -> Result<Tls, BuildError> {
        let trust = parse_optional(&self.trust, |path| authorities(path, outside))?.unwrap_or_default();
        // A certificate is usually kept with its key, so either may be missing where secrets are.
        if let (Some(certificate), Some(key), Some(report)) =
            (&self.certificate, &self.key, outside.on_absent_secret)
            && [certificate, key].iter().all(|path| is_path(path.get_ref()))
            && [certificate, key].iter().any(|path| read_pem(path.get_ref(), outside).is_err())
        {
            report("the certificate and key in [tls]");
            return Ok(Tls { trust, ..Tls::default() });
        }
        let chain =
            parse_optional(&self.certificate, |path| certificates(path, outside))?.unwrap_or_default();
        let admin = self.admin.as_ref().filter(|admin| *admin.get_ref());
        let server = match (&self.certificate, &self.key, admin) {
            (Some(_), Some(_), _) => {
                parse_optional(&self.key, |path| server_config(chain.clone(), path, outside))?
            }
            (Some(alone), None, _) | (None, Some(alone), _) => {
                return Err(BuildError::at(
                    alone,
                    "TLS needs both certificate and key; they may name one file",
                ));
            }
            (None, None, Some(admin)) => {
                return Err(BuildError::at(admin, "admin needs a certificate and a key"));
            }
            (None, None, None) => None,
        };
        Ok(Tls { server, admin: admin.is_some(), trust, chain })
    }
}

fn authorities(path: &str, outside: &Outside) -> Result<Vec<CertificateDer<'static>>, String> {
    let authorities = certificates(path, outside)?;
    // The store is built only to find a certificate that the client would refuse later.
    let mut store = RootCertStore::empty();
    for authority in &authorities {
        store.add(authority.clone()).map_err(|error| format!("{path}: {error}"))?;
    }
    Ok(authorities)
}

fn server_config(
    chain: Vec<CertificateDer<'static>>,
    path: &str,
    outside: &Outside,
) -> Result<Arc<ServerConfig>, String> {
    let text = read_pem(path, outside)?;
    // The parser's own error is dropped, because it may quote the key.
    let Ok(key) = PrivateKeyDer::from_pem_slice(text.as_bytes()) else {
        if text.contains("ENCRYPTED") {
            return Err(format!("the key in {path} has a passphrase; take it off with `openssl pkey`"));
        }
        return Err(format!("{path} holds no private key in PEM"));
    };
    let built = ServerConfig::builder_with_provider(Tls::crypto())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    let mut config = built.map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => format!("{path} is not the key of the first certificate"),
        error => format!("cannot use {path} with its certificate: {error}"),
    })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}

fn certificates(path: &str, outside: &Outside) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(read_pem(path, outside)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        Ok(_) => Err(format!("{path} holds no certificate in PEM")),
        Err(_) => Err(format!("the PEM in {path} is damaged or cut short")),
    }
}

/// A key that was pasted in place of a path, whole or as base64, must not come back as the name of a missing file.
fn is_path(text: &str) -> bool {
    !text.contains(['\n', '\r']) && !text.contains("-----") && text.len() <= 200
}

fn read_pem(path: &str, outside: &Outside) -> Result<String, String> {
    if !is_path(path) {
        return Err("write the path of a PEM file, not what it holds".into());
    }
    (outside.file)(&outside.folder.join(path.strip_prefix("file:").unwrap_or(path))).map_err(|why| {
        why.replace(
            NOT_UTF8,
            "it is not PEM; convert it with `openssl x509` or `openssl pkey`, and `-inform der`",
        )
    })
}
