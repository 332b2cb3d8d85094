//! The `dns` and `kubernetes` keys of a pool that does not list its backends.

use std::fmt;

use serde::Deserialize;
use toml::Value;
use url::{Host, Url};

use super::BaseUrl;
use super::error::BuildError;
use super::located::Located;
use super::raw::Text;
use super::read::{parse_one, parse_optional};

/// The source from which a pool's backends are discovered.
#[derive(Clone, Debug, PartialEq)]
pub enum Discovery {
    /// Each address of `name` is a backend.
    Dns {
        name: String,
        port: u16,
    },
    Kubernetes(Service),
}

/// A Kubernetes Service, whose endpoints are the backends.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    /// `None` means the gateway's own namespace.
    pub namespace: Option<String>,
    /// `None` means the Service's only port.
    pub port: Option<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Port {
    Name(String),
    Number(u16),
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct RawService {
    /// The name of the Service.
    service: Text,
    /// The namespace of the Service. By default it is the gateway's own.
    namespace: Option<Text>,
    /// A port's name, or the pods' port. It may be left out if the Service has only one.
    #[cfg_attr(test, schemars(schema_with = "super::schema::string_or_integer"))]
    #[serde(default)]
    port: Option<Located<Value>>,
}

impl Discovery {
    pub(super) fn parse_dns(text: &str) -> Result<Self, String> {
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

impl RawService {
    pub fn build(&self) -> Result<Discovery, BuildError> {
        Ok(Discovery::Kubernetes(Service {
            name: parse_one(&self.service, dns_label)?,
            namespace: parse_optional(&self.namespace, dns_label)?,
            port: self.port.as_ref().map(port).transpose()?,
        }))
    }
}

fn port(raw: &Located<Value>) -> Result<Port, BuildError> {
    let text = match raw.get_ref() {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    match text.parse::<i64>() {
        Ok(number @ 1..=65_535) => Ok(Port::Number(number as u16)),
        Err(_) if raw.get_ref().is_str() && dns_label(&text).is_ok() => Ok(Port::Name(text)),
        _ => Err(BuildError::at(
            raw,
            "write the name of one of the Service's ports, or the pods' port, like 8000",
        )),
    }
}

/// Checks a Kubernetes name, which goes into a label selector or a URL's path.
fn dns_label(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if !is_plain || !(1..=63).contains(&text.len()) {
        return Err(
            "a name in Kubernetes has 1 to 63 small letters, digits and dashes; the namespace has a key of its own",
        );
    }
    Ok(text.into())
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
