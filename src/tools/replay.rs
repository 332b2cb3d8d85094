//! Sends one captured request to an engine again, and compares the answers.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use serde::Serialize;
use strum::Display;

use crate::core::answer::Answer;
use crate::core::config::{BaseUrl, Config};
use crate::core::engine::{Dialect, Endpoint, Engine, EngineSettings, Outcome};
use crate::core::record::view::RequestView;
use crate::core::record::{clip, own_id_in};
use crate::core::replay::{self, CapturedExchange};
use crate::core::sampling::Sampling;
use crate::proxy::audit::content_file;
use crate::proxy::net::HttpClient;

/// No capture is larger: it has three parts of at most 4 MiB, each byte of which may take six in JSON.
const MAX_CAPTURE: u64 = 80 << 20;

pub struct Replayer<'c> {
    pub client: HttpClient,
    pub content: PathBuf,
    /// Without it, each request goes to the backend that it ran on.
    pub against: Option<BaseUrl>,
    /// The engine behind `against`, if that is known.
    pub engine: Option<Engine>,
    pub served_as: Option<String>,
    pub authorization: Option<HeaderValue>,
    pub config: Option<&'c Config>,
    pub timeout: Duration,
}

/// Its JSON form is what `replay --json` prints.
#[derive(Serialize)]
pub struct Replay {
    pub id: String,
    pub verdict: Verdict,
    /// Why it was refused or failed, or what may explain a difference.
    pub notes: Vec<String>,
    pub original: Option<String>,
    pub replayed: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Same,
    Different,
    /// It was answered now, and has no whole answer of its own to compare with.
    Uncompared,
    /// It was sent, and got no answer.
    Failed,
    /// It was not sent.
    Refused,
}

/// A request that is ready to be sent.
struct Prepared {
    url: String,
    endpoint: &'static Endpoint,
    body: Vec<u8>,
    authorization: Option<HeaderValue>,
    original: Option<Answer>,
}

impl Replayer<'_> {
    /// Returns `None` for a record whose id or time is not the gateway's, and so must not become a path.
    pub fn capture_path(&self, record: &RequestView) -> Option<PathBuf> {
        Some(self.content.join(content_file(&own_id_in(&record.id)?, record.time.parse().ok()?)))
    }

    pub async fn replay(&self, record: &RequestView<'_>) -> Replay {
        let ended = |verdict, note| Replay {
            id: record.id.to_string(),
            verdict,
            notes: vec![note],
            original: None,
            replayed: None,
        };
        let Prepared { url, endpoint, body, authorization, original } = match self.prepare(record) {
            Ok(prepared) => prepared,
            Err(why) => return ended(Verdict::Refused, why),
        };
        let reply =
            match self.client.fetch(&url, Some(body.into()), authorization.as_ref(), self.timeout).await {
                Ok(reply) => reply,
                Err(error) => return ended(Verdict::Failed, format!("{url}: {error}")),
            };
        let Some(replayed) =
            Answer::read(endpoint.surface, &reply.body).filter(|_| reply.status.is_success())
        else {
            let said = clip(&String::from_utf8_lossy(&reply.body));
            return ended(Verdict::Failed, format!("{url} gave {} and no answer: {said}", reply.status));
        };
        let (verdict, mut notes) = match &original {
            Some(original) if *original == replayed => (Verdict::Same, Vec::new()),
            Some(_) => (Verdict::Different, Vec::from_iter(why_it_may_differ(record).map(str::to_owned))),
            None => (
                Verdict::Uncompared,
                vec![format!(
                    "the original, which ended as {}, has no whole answer",
                    record.outcome.as_str()
                )],
            ),
        };
        if reply.headers.contains_key("x-tokenweir-id") {
            notes.push("that URL is a gateway's, whose rules may have changed the values".into());
        }
        let original = original.map(|answer| answer.to_text());
        Replay { id: record.id.to_string(), verdict, notes, original, replayed: Some(replayed.to_text()) }
    }

    fn prepare(&self, record: &RequestView) -> Result<Prepared, String> {
        let endpoint = replay::endpoint_of(record).map_err(|error| error.to_string())?;
        let capture = self.read_capture(record)?;
        let recorded = record.engine.as_ref().and_then(|engine| engine.parse::<Engine>().ok());
        // The record has a version too, which a list of models does not show.
        let is_recorded = |engine: &&Engine| {
            engine.version.is_none() && recorded.as_ref().is_some_and(|it| it.family == engine.family)
        };
        let engine = self.engine.as_ref().filter(|engine| !is_recorded(engine)).or(recorded.as_ref());
        let engine = engine
            .ok_or("its record names no engine that this release knows; give --against and --engine")?;
        let settings = EngineSettings::new(Arc::new(Dialect::of(engine.clone())), None);
        let salt = ulid::Ulid::generate().to_string();
        let body = replay::body(record, &capture, &settings, self.served_as.as_deref(), &salt)
            .map_err(|error| error.to_string())?;
        let (url, pools_key) = match &self.against {
            Some(url) => (url.clone(), None),
            None => self.own_backend(record)?,
        };
        let is_whole = record.outcome.is(Outcome::Ok);
        Ok(Prepared {
            url: url.join(endpoint.path),
            endpoint,
            body,
            authorization: self.authorization.clone().or(pools_key),
            original: is_whole.then(|| Answer::read(endpoint.surface, capture.reply.as_bytes())).flatten(),
        })
    }

    fn read_capture(&self, record: &RequestView) -> Result<CapturedExchange, String> {
        let path = self.capture_path(record).ok_or("its record has no id or time of the gateway's")?;
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_CAPTURE).read_to_end(&mut bytes)) {
            Ok(_) => serde_json::from_slice(&bytes)
                .map_err(|error| format!("{} is damaged: {error}", path.display())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(format!("it was not captured, or has been erased: there is no {}", path.display()))
            }
            Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        }
    }

    /// Returns the backend that a request ran on. Its pool's key goes only to an address that the pool lists, since
    /// whoever can write to the log could name any other.
    fn own_backend(&self, record: &RequestView) -> Result<(BaseUrl, Option<HeaderValue>), String> {
        let name = record.backend.as_deref().unwrap_or_default();
        let url = name.parse::<BaseUrl>().ok().filter(|_| name.contains("://"));
        let url = url.ok_or_else(|| format!("it ran on {name}, which is no address; give --against URL"))?;
        let pool = self.config.zip(record.pool.as_deref()).and_then(|(config, pool)| config.pools.get(pool));
        let key =
            pool.filter(|pool| pool.backends.contains(&url)).and_then(|pool| pool.authorization.clone());
        Ok((url, key))
    }
}

fn why_it_may_differ(record: &RequestView) -> Option<&'static str> {
    match record.sampling.as_ref()?.known()? {
        Sampling::Random => Some("it ran without a seed, so another answer is to be expected"),
        Sampling::Unknown => Some("it is not known to have run greedily or with a seed"),
        Sampling::Greedy | Sampling::Seeded | Sampling::Beam => None,
    }
}
