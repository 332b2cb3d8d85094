//! Whose certificates the client accepts.

use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

use crate::core::config::Tls;

/// Returns a client configuration that trusts the system's certificate authorities and `extra`.
pub fn trusting(extra: &[CertificateDer<'static>]) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        // A bare container has no certificate store.
        roots.roots = webpki_roots::TLS_SERVER_ROOTS.to_vec();
    }
    roots.add_parsable_certificates(extra.iter().cloned());
    ClientConfig::builder_with_provider(Tls::crypto())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions of TLS")
        .with_root_certificates(roots)
        .with_no_client_auth()
}
