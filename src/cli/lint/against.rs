//! Reads what `--against` names.

use std::path::Path;
use std::time::Duration;

use super::tree;
use crate::core::config::BaseUrl;
use crate::proxy::net::HttpClient;
use crate::tools::lint::{Encoding, Scrape, Source};

const DEADLINE: Duration = Duration::from_secs(10);

pub async fn source(text: &str) -> Result<Source, String> {
    let path = Path::new(text);
    let is_file = path.exists() && !path.is_dir();
    let (label, bytes) = match Source::release(text) {
        Some(release) if !is_file => return release.map_err(|why| format!("--against: {why}")),
        _ if !is_file && (text.contains(':') || text.parse::<u16>().is_ok()) => fetch(text).await?,
        _ => {
            let forms = "--against takes a URL, a saved scrape, or the like of vllm@0.35.0 or sglang@1.0.1";
            (text.to_owned(), tree::bytes(path).map_err(|why| format!("cannot read {text}: {why}; {forms}"))?)
        }
    };
    let scrape = Encoding::decode(&bytes).and_then(|(_, text)| Scrape::parse(&text));
    let scrape = scrape.map_err(|why| format!("{label} is not a scrape: {why}"))?;
    Ok(Source::scrape(label, scrape))
}

async fn fetch(text: &str) -> Result<(String, Vec<u8>), String> {
    let base = text.parse::<BaseUrl>().map_err(|error| format!("--against: {error}"))?;
    let has_path = base.as_str().matches('/').count() > 2;
    let url = base.join(if has_path { "" } else { "/metrics" });
    let client = HttpClient::new();
    let mut reply = client.fetch(&url, None, None, DEADLINE).await;
    // Some engines mount the page as a folder. Where a redirect points is not followed.
    if reply.as_ref().is_ok_and(|reply| reply.status.is_redirection()) {
        reply = client.fetch(&format!("{url}/"), None, None, DEADLINE).await;
    }
    match reply {
        Ok(reply) if reply.status.is_success() => Ok((url, reply.body.into())),
        Ok(reply) => {
            let hint = if reply.status == 404 { "; SGLang needs --enable-metrics" } else { "" };
            Err(format!("{url} answers {}{hint}", reply.status))
        }
        Err(error) => Err(format!("{url}: {error}")),
    }
}
