//! Who can use the clients' port without a key: from the network, and from a page in a browser.

use url::Url;

use super::Config;
use super::address::host_name;
use super::error::BuildError;
use super::raw::RawConfig;

/// The entry of `origins` that allows every page.
pub const ANY_ORIGIN: &str = "*";

impl Config {
    pub fn listens_on_loopback(&self) -> bool {
        self.listen.ip().to_canonical().is_loopback()
    }
}

/// Refuses a gateway that would put an engine's key on the requests of anyone on the network, unless that is meant.
pub(super) fn refuse_lent_key(config: &Config, raw: &RawConfig) -> Result<(), BuildError> {
    if config.listens_on_loopback() || !config.keys.is_empty() || config.anonymous {
        return Ok(());
    }
    match raw.pools.iter().find_map(|(name, pool)| Some((name, pool.api_key.as_ref()?))) {
        None => Ok(()),
        Some((name, api_key)) => {
            let message = format!(
                "anyone who can reach {} could use the api_key of pool `{name}`; add [keys.NAME], or put \
                 anonymous = true at the top of the file if that is meant",
                config.listen
            );
            Err(BuildError::at(api_key, message))
        }
    }
}

/// Reads an entry of `hosts`. One that starts with `*.` keeps its dot, and stands for every name that ends so.
pub(super) fn host_pattern(text: &str) -> Result<String, &'static str> {
    let name = match text.trim().strip_prefix("*.") {
        Some(suffix) => host_name(suffix).map(|suffix| format!(".{suffix}")),
        None => host_name(text),
    };
    name.map_err(|_| "write a name like llm.example.com or *.example.com, without a scheme")
}

/// Reads an entry of `origins`, and returns it as a browser would send it.
pub(super) fn origin(text: &str) -> Result<String, &'static str> {
    if text.trim() == ANY_ORIGIN {
        return Ok(ANY_ORIGIN.into());
    }
    match Url::parse(text.trim()) {
        Ok(url) if matches!(url.scheme(), "http" | "https") && url.path() == "/" && !text.contains('*') => {
            Ok(url.origin().ascii_serialization())
        }
        _ => Err("write an origin like https://chat.example.com, without a path, or * for all"),
    }
}
