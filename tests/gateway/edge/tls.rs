//! TLS from clients, and towards engines under a private authority.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

use super::*;
use crate::commands::run;

pub const TLS: &str = "[tls]\ncertificate = 'cert.pem'\nkey = 'key.pem'";

/// A certificate, its key, and an authority of its own, in PEM.
pub struct Identity {
    authority: String,
    certificate: String,
    key: String,
}

fn ring() -> Arc<rustls::crypto::CryptoProvider> {
    #[expect(deprecated, reason = "the gateway's own provider")]
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Identity {
    pub fn of(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        Self { authority: authority.pem(), certificate: certificate.pem(), key: key.serialize_pem() }
    }

    pub fn files(&self) -> [(&str, &str); 3] {
        [("ca.pem", &self.authority), ("cert.pem", &self.certificate), ("key.pem", &self.key)]
    }

    /// For a client that trusts only this authority.
    pub fn trusted(&self, protocol: &str) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.authority.as_bytes()).unwrap()).unwrap();
        let mut config = ClientConfig::builder_with_provider(ring())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config)
    }

    fn connect(&self, url: &str) -> std::io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let mut tls =
            ClientConnection::new(self.trusted("http/1.1"), "127.0.0.1".try_into().unwrap()).unwrap();
        let mut socket = connect(url);
        tls.complete_io(&mut socket)?;
        Ok(StreamOwned::new(tls, socket))
    }

    /// Serves `backend` under this certificate for as long as the runtime lasts.
    fn front(&self, backend: &str) -> (String, tokio::runtime::Runtime) {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        let config = ServerConfig::builder_with_provider(ring())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
        let (acceptor, backend) =
            (tokio_rustls::TlsAcceptor::from(Arc::new(config)), address(backend).to_owned());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, plain) = (acceptor.accept(socket), tokio::net::TcpStream::connect(backend.clone()));
                tokio::spawn(async {
                    tokio::io::copy_bidirectional(&mut tls.await?, &mut plain.await?).await
                });
            }
        });
        (url, runtime)
    }
}

#[test]
fn a_reload_renews_the_certificate_under_an_open_stream() {
    let ((engine, more), [old, new]) = (engine(), ["127.0.0.1"; 2].map(Identity::of));
    let gateway = start(&pooled(TLS, &engine.url), &old.files());
    let mut stream = old.connect(&gateway.url).unwrap();
    post(&mut stream, "", chat(json!({"stream": true})).to_string());
    read_until(&mut stream, TOKEN);

    save(&gateway, "cert.pem", &new.certificate);
    assert!(reload(&gateway).text.contains("key.pem is not the key of the first certificate"));
    assert!(old.connect(&gateway.url).is_ok());
    save(&gateway, "key.pem", &new.key);
    assert_eq!(reload(&gateway).json()["changes"], json!(["tls.certificate: another certificate"]));
    assert!(old.connect(&gateway.url).is_err());
    let mut socket = new.connect(&gateway.url).unwrap();
    post(&mut socket, "", padded(300_000));
    assert_eq!(hear(&mut socket), (200, WHOLE.into()));
    drop(more);
    finish(&mut stream);
}

#[test]
fn plain_http_is_told_to_use_https_on_either_port() {
    let ((engine, _more), identity) = (engine(), Identity::of("127.0.0.1"));
    let gateway = start(&pooled(&format!("{TLS}\nadmin = true"), &engine.url), &identity.files());
    for url in [&gateway.url, &gateway.admin] {
        let mut socket = connect(url);
        post(&mut socket, "", padded(200));
        assert_eq!(refusal(hear(&mut socket)), "400 : this port speaks TLS; use https://");
    }
    let mut admin = identity.connect(&gateway.admin).unwrap();
    write!(admin, "GET /readyz HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    assert_eq!((hear(&mut admin).0, engine.received().len()), (200, 0));
}

#[test]
fn an_engine_gets_requests_only_under_a_trusted_certificate_for_its_name() {
    let mock = Mock::start(&[]);
    let trust = "[tls]\ntrust = 'ca.pem'";
    for (name, config, fault) in [
        ("127.0.0.1", "", Some("UnknownIssuer")),
        ("other.test", trust, Some("not valid for name")),
        ("127.0.0.1", trust, None),
    ] {
        let identity = Identity::of(name);
        let (url, _runtime) = identity.front(&mock.url);
        let gateway = start(&pooled(config, &url), &identity.files());
        let reply = gateway.chat(json!({"stream": true}));
        let Some(fault) = fault else {
            assert!(reply.text.ends_with("[DONE]\n\n") && gateway.record(&reply)["backend"] == url);
            continue;
        };
        assert_eq!((reply.status, mock.log().len()), (503, 0));
        let findings = gateway.get("/api/findings").text;
        assert!(findings.contains(fault), "{findings}");
    }
}

#[test]
fn pem_files_work_as_people_save_them_or_the_cause_is_named() {
    let Identity { certificate, key, .. } = Identity::of("127.0.0.1");
    let both = format!("\u{feff}Bag Attributes\n{key}{certificate}").replace('\n', "\r\n");
    let locked = key.replace("PRIVATE", "ENCRYPTED PRIVATE");
    for (certificate, key, fault) in [
        (&*both, &*both, None),
        (&key, &certificate, Some("cert.pem holds no certificate")),
        (&certificate[..200], &key, Some("cert.pem is damaged or cut short")),
        (&certificate, &certificate, Some("key.pem holds no private key")),
        (&certificate, &locked, Some("has a passphrase")),
    ] {
        let files = [("a.toml", TLS), ("cert.pem", certificate), ("key.pem", key)];
        let (status, said) = run("check --config a.toml", &files.map(|(name, text)| (name, text.as_bytes())));
        assert!(status == i32::from(fault.is_some()) && said.contains(fault.unwrap_or("")), "{said}");
    }
}

#[test]
fn an_expired_certificate_is_a_finding_of_check() {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let (certificate, key) = (params.self_signed(&key).unwrap().pem(), key.serialize_pem());
    let files =
        [("a.toml", TLS.as_bytes()), ("cert.pem", certificate.as_bytes()), ("key.pem", key.as_bytes())];
    for command in ["check --config a.toml", "serve --config a.toml --backend 1"] {
        let (status, said) = run(command, &files);
        assert!(status == 1 && said.contains("expired at 2020-01-01"), "{said}");
    }
}
