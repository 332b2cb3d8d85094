//! The `[limits]`, `[deadlines]` and `[shutdown]` tables.

use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::error::Fault;
use super::quantity::{Amount, Size, size, time, time_or_off};
use super::read::optional;

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// One request's body, after decompression.
    pub body: usize,
    /// All request bodies that are held at once.
    pub bodies: usize,
    /// A request's line and headers.
    pub headers: usize,
    /// One event of a stream, or a reply that is not streamed.
    pub event: usize,
    pub connections: usize,
    /// Requests at once on one HTTP/2 connection.
    pub streams: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadlines {
    /// For a client's handshake, for its request's head, and for its body.
    pub read: Duration,
    /// For a client's connection between requests.
    pub idle: Duration,
    /// For a connection to a backend.
    pub connect: Duration,
    /// From sending a request to its stream's first output.
    pub first_token: Option<Duration>,
    /// Between two pieces of a stream.
    pub silence: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shutdown {
    /// New requests are still taken for so long after `/readyz` fails.
    pub notice: Duration,
    /// Then open requests get so long to finish.
    pub drain: Duration,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WrittenLimits {
    body: Option<Amount>,
    bodies: Option<Amount>,
    headers: Option<Amount>,
    event: Option<Amount>,
    connections: Option<Spanned<i64>>,
    streams: Option<Spanned<i64>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WrittenDeadlines {
    read: Option<Amount>,
    idle: Option<Amount>,
    connect: Option<Amount>,
    first_token: Option<Amount>,
    silence: Option<Amount>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WrittenShutdown {
    notice: Option<Amount>,
    drain: Option<Amount>,
}

const SHORTEST: Duration = Duration::from_millis(10);

impl Default for Limits {
    fn default() -> Self {
        Self {
            body: 64 << 20,
            bodies: 1 << 30,
            headers: 64 << 10,
            event: 32 << 20,
            connections: 65_536,
            streams: 256,
        }
    }
}

impl Default for Deadlines {
    fn default() -> Self {
        Self {
            read: Duration::from_secs(60),
            // Longer than clients and load balancers keep theirs, so that they are the ones who close.
            idle: Duration::from_secs(620),
            connect: Duration::from_secs(2),
            first_token: Some(Duration::from_secs(600)),
            silence: Some(Duration::from_secs(300)),
        }
    }
}

impl WrittenLimits {
    pub fn build(&self) -> Result<Limits, Fault> {
        let usual = Limits::default();
        let size = |given, least: u64, most: u64, usual: usize| {
            let bytes = optional(given, |text| size(text, least, most))?;
            Ok::<_, Fault>(bytes.map_or(usual, |bytes| bytes.try_into().unwrap_or(usize::MAX)))
        };
        let limits = Limits {
            body: size(&self.body, 1 << 10, 1 << 30, usual.body)?,
            bodies: size(&self.bodies, 1 << 10, 1 << 40, usual.bodies)?,
            // Less would not hold an ordinary token and cookies.
            headers: size(&self.headers, 8 << 10, 1 << 20, usual.headers)?,
            event: size(&self.event, 1 << 10, 1 << 30, usual.event)?,
            connections: count(&self.connections)?.map_or(usual.connections, |count| count as usize),
            streams: count(&self.streams)?.unwrap_or(usual.streams),
        };
        match self.bodies.as_ref().filter(|_| limits.bodies < limits.body) {
            Some(bodies) => Err(Fault::at(
                bodies,
                format!(
                    "bodies must have room for one body of {}; raise it, or lower body",
                    Size(limits.body as u64)
                ),
            )),
            None => Ok(limits),
        }
    }
}

impl WrittenDeadlines {
    pub fn build(&self) -> Result<Deadlines, Fault> {
        let usual = Deadlines::default();
        let (time, time_or_off) =
            (|text: &str| time(text, SHORTEST), |text: &str| time_or_off(text, SHORTEST));
        Ok(Deadlines {
            read: optional(&self.read, time)?.unwrap_or(usual.read),
            idle: optional(&self.idle, time)?.unwrap_or(usual.idle),
            connect: optional(&self.connect, time)?.unwrap_or(usual.connect),
            first_token: optional(&self.first_token, time_or_off)?.unwrap_or(usual.first_token),
            silence: optional(&self.silence, time_or_off)?.unwrap_or(usual.silence),
        })
    }
}

impl WrittenShutdown {
    pub fn build(&self) -> Result<Shutdown, Fault> {
        let time = |text: &str| time(text, Duration::ZERO);
        Ok(Shutdown {
            notice: optional(&self.notice, time)?.unwrap_or_default(),
            // Kubernetes kills a pod 30 s after SIGTERM, unless it was told otherwise.
            drain: optional(&self.drain, time)?.unwrap_or(Duration::from_secs(25)),
        })
    }
}

/// A whole number of at least 1.
pub(super) fn count(given: &Option<Spanned<i64>>) -> Result<Option<u32>, Fault> {
    let read = |given: &Spanned<i64>| {
        let count = u32::try_from(*given.get_ref()).ok().filter(|count| *count > 0);
        count.ok_or_else(|| Fault::at(given, format!("write a whole number from 1 to {}", u32::MAX)))
    };
    given.as_ref().map(read).transpose()
}
