//! The `[tls]` table: our certificate, and whose we trust.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{RootCertStore, ServerConfig};
use serde::Deserialize;
use toml::Spanned;

use super::Outside;
use super::build::NOT_UTF8;
use super::error::Fault;
use super::file::Text;
use super::read::optional;

#[derive(Debug, Default)]
pub struct Tls {
    /// For the clients' port.
    pub server: Option<Arc<ServerConfig>>,
    /// The admin port uses it too.
    pub admin: bool,
    /// Authorities beside the system's, for backends and the collector.
    pub trust: Vec<CertificateDer<'static>>,
    pub(super) chain: Vec<CertificateDer<'static>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    certificate: Option<Text>,
    key: Option<Text>,
    admin: Option<Spanned<bool>>,
    trust: Option<Text>,
}

impl Tls {
    /// Says so, if our certificate has.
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

impl Written {
    pub fn build(&self, outside: &Outside) -> Result<Tls, Fault> {
        let chain = optional(&self.certificate, |path| certificates(path, outside))?.unwrap_or_default();
        let admin = self.admin.as_ref().filter(|admin| *admin.get_ref());
        let server = match (&self.certificate, &self.key, admin) {
            (Some(_), Some(_), _) => optional(&self.key, |path| server(chain.clone(), path, outside))?,
            (Some(alone), None, _) | (None, Some(alone), _) => {
                return Err(Fault::at(alone, "TLS needs both certificate and key; they may name one file"));
            }
            (None, None, Some(admin)) => return Err(Fault::at(admin, "admin needs a certificate and a key")),
            (None, None, None) => None,
        };
        let trust = optional(&self.trust, |path| {
            let (all, mut store) = (certificates(path, outside)?, RootCertStore::empty());
            let sound = all.iter().try_for_each(|authority| store.add(authority.clone()));
            sound.map(|()| all).map_err(|error| format!("{path}: {error}"))
        })?;
        Ok(Tls { server, admin: admin.is_some(), trust: trust.unwrap_or_default(), chain })
    }
}

fn server(
    chain: Vec<CertificateDer<'static>>,
    path: &str,
    outside: &Outside,
) -> Result<Arc<ServerConfig>, String> {
    let text = pem(path, outside)?;
    // The parser's own error may quote the key.
    let key =
        PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| match text.contains("ENCRYPTED") {
            true => format!("the key in {path} has a passphrase; take it off with `openssl pkey`"),
            false => format!("{path} holds no private key in PEM"),
        })?;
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
    match CertificateDer::pem_slice_iter(pem(path, outside)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        Ok(_) => Err(format!("{path} holds no certificate in PEM")),
        Err(_) => Err(format!("the PEM in {path} is damaged or cut short")),
    }
}

fn pem(path: &str, outside: &Outside) -> Result<String, String> {
    // A key pasted here, whole or as base64, must not come back as the name of a missing file.
    if path.contains(['\n', '\r']) || path.contains("-----") || path.len() > 200 {
        return Err("write the path of a PEM file, not what it holds".into());
    }
    (outside.file)(&outside.folder.join(path.strip_prefix("file:").unwrap_or(path))).map_err(|why| {
        why.replace(
            NOT_UTF8,
            "it is not PEM; convert it with `openssl x509` or `openssl pkey`, and `-inform der`",
        )
    })
}
