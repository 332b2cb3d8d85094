//! Reads what `--against` names.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use super::file_set::read_bytes;
use crate::core::config::BaseUrl;
use crate::proxy::net::HttpClient;
use crate::tools::lint::{FileText, MetricSource, ScrapedNames};

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads one `--against` value: a release, a URL or a saved scrape. A file of that name comes first.
pub async fn read_source(text: &str) -> Result<MetricSource, Box<dyn Error + Send + Sync>> {
    let path = Path::new(text);
    let is_file = path.exists() && !path.is_dir();
    if !is_file && let Some(release) = MetricSource::release(text) {
        return Ok(release.map_err(|why| format!("--against: {why}"))?);
    }
    let is_address = !is_file && (text.contains(':') || text.parse::<u16>().is_ok());
    let (label, bytes) = if is_address {
        fetch(text).await?
    } else {
        let forms = "--against takes a URL, a saved scrape, or the like of vllm@0.35.0 or sglang@1.0.1";
        (text.to_owned(), read_bytes(path).map_err(|why| format!("cannot read {text}: {why}; {forms}"))?)
    };
    let not_a_scrape = |why: &dyn Error| format!("{label} is not a scrape: {why}");
    let page = FileText::decode(&bytes).map_err(|error| not_a_scrape(&error))?;
    let scrape = ScrapedNames::parse(&page.text).map_err(|error| not_a_scrape(&error))?;
    Ok(MetricSource::scrape(label, scrape))
}

/// Fetches a metrics page, and returns its URL and its body.
async fn fetch(text: &str) -> Result<(String, Vec<u8>), String> {
    let base = text.parse::<BaseUrl>().map_err(|error| format!("--against: {error}"))?;
    let has_path = base.as_str().matches('/').count() > 2;
    let url = base.join(if has_path { "" } else { "/metrics" });
    let client = HttpClient::new();
    let mut reply = client.fetch(&url, None, None, FETCH_TIMEOUT).await;
    // Some engines mount the page as a folder. Where a redirect points is not followed.
    if reply.as_ref().is_ok_and(|reply| reply.status.is_redirection()) {
        reply = client.fetch(&format!("{url}/"), None, None, FETCH_TIMEOUT).await;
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
