//! Where a pool's backends are found, if it does not list them.

use std::fmt;

use serde::Deserialize;
use toml::{Spanned, Value};
use url::{Host, Url};

use super::BaseUrl;
use super::error::Fault;
use super::file::Text;
use super::read::optional;

#[derive(Clone, Debug, PartialEq)]
pub enum Discovery {
    /// Each address of `name` is a backend.
    Dns {
        name: String,
        port: u16,
    },
    Kubernetes(Service),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    /// `None` for the gateway's own.
    pub namespace: Option<String>,
    /// `None` for its only one.
    pub port: Option<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Port {
    Name(String),
    Number(u16),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WrittenService {
    service: Text,
    namespace: Option<Text>,
    port: Option<Spanned<Value>>,
}

impl Discovery {
    pub(super) fn dns(text: &str) -> Result<Self, String> {
        let url = text.parse::<BaseUrl>().map_err(|error| error.to_string())?;
        let url = Url::parse(url.as_str()).map_err(|error| error.to_string())?;
        match (url.scheme(), url.host(), url.port_or_known_default(), url.path()) {
            ("https", ..) => Err(
                "backends are reached by address, which no certificate names; list https ones in `backends`"
                    .into(),
            ),
            (_, Some(Host::Domain(name)), Some(port), "/") if text.contains(&format!(":{port}")) => {
                Ok(Self::Dns { name: name.into(), port })
            }
            _ => Err("write a name and a port, like vllm.llm.svc:8000".into()),
        }
    }
}

impl WrittenService {
    pub fn build(&self) -> Result<Discovery, Fault> {
        let port = self.port.as_ref().map(|port| {
            let written = port.get_ref().as_str().map_or_else(|| port.get_ref().to_string(), str::to_owned);
            match (written.parse::<i64>(), port.get_ref()) {
                (Ok(number @ 1..=65_535), _) => Ok(Port::Number(number as u16)),
                (Err(_), Value::String(name)) if label(name).is_ok() => Ok(Port::Name(name.clone())),
                _ => Err(Fault::at(
                    port,
                    "write the name of one of the Service's ports, or the pods' port, like 8000",
                )),
            }
        });
        Ok(Discovery::Kubernetes(Service {
            name: label(self.service.get_ref()).map_err(|why| Fault::at(&self.service, why))?,
            namespace: optional(&self.namespace, label)?,
            port: port.transpose()?,
        }))
    }
}

/// It goes into a selector or a path.
fn label(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    match is_plain && (1..=63).contains(&text.len()) {
        true => Ok(text.into()),
        false => Err("a name in Kubernetes has 1 to 63 small letters, digits and dashes; the namespace has a key of its own".into()),
    }
}

impl fmt::Display for Discovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns { name, .. } => write!(f, "the name {name}"),
            Self::Kubernetes(Service { name, namespace: Some(namespace), .. }) => {
                write!(f, "Service {namespace}/{name}")
            }
            Self::Kubernetes(Service { name, .. }) => write!(f, "Service {name}"),
        }
    }
}
