//! The `[limits]`, `[deadlines]` and `[shutdown]` tables.

use std::time::Duration;

use serde::Deserialize;

use super::error::BuildError;
use super::located::Located;
use super::quantity::{RawSize, RawTime, Size, size, time, time_or_off};
use super::read::{parse_optional, positive_count};

/// Limits on what clients and engines may send. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// The size of one request's body, after decompression.
    pub body: usize,
    /// The size of all request bodies that are held at once.
    pub bodies: usize,
    /// The size of a request's line and headers.
    pub headers: usize,
    /// The size of one event of a stream, or of a reply that is not streamed.
    pub event: usize,
    pub connections: usize,
    /// The number of requests at once on one HTTP/2 connection.
    pub streams: u32,
}

/// The time that each stage of a request may take. `None` is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadlines {
    /// The time for a client's handshake, for its request's head, and for its body.
    pub read: Duration,
    /// The time that a client's connection may idle between requests.
    pub idle: Duration,
    /// The time to connect to a backend.
    pub connect: Duration,
    /// The time from sending a request to its stream's first output.
    pub first_token: Option<Duration>,
    /// The time between two pieces of a stream.
    pub silence: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shutdown {
    /// The time for which new requests are still taken after `/readyz` starts to fail.
    pub notice: Duration,
    /// The time that open requests then get to finish.
    pub drain: Duration,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawLimits {
    /// The size of one request's body, after decompression.
    #[cfg_attr(test, schemars(extend("default" = "64MiB")))]
    body: Option<RawSize>,
    /// The size of all bodies that are held at once.
    #[cfg_attr(test, schemars(extend("default" = "1GiB")))]
    bodies: Option<RawSize>,
    /// The size of a request's line and headers.
    #[cfg_attr(test, schemars(extend("default" = "64KiB")))]
    headers: Option<RawSize>,
    /// The size of one event of a stream.
    #[cfg_attr(test, schemars(extend("default" = "32MiB")))]
    event: Option<RawSize>,
    /// The number of connections from clients.
    #[cfg_attr(test, schemars(range(min = 1), extend("default" = 65536)))]
    connections: Option<Located<i64>>,
    /// The number of requests at once on one HTTP/2 connection.
    #[cfg_attr(test, schemars(range(min = 1), extend("default" = 256)))]
    streams: Option<Located<i64>>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawDeadlines {
    /// The time for a client's handshake, for its request's head, and for a pause in its body.
    #[cfg_attr(test, schemars(extend("default" = "60s")))]
    read: Option<RawTime>,
    /// The time that a connection may idle between requests, or that a client may read nothing.
    #[cfg_attr(test, schemars(extend("default" = "620s")))]
    idle: Option<RawTime>,
    /// The time to connect to a backend.
    #[cfg_attr(test, schemars(extend("default" = "2s")))]
    connect: Option<RawTime>,
    /// The time until a stream's first output, or off.
    #[cfg_attr(test, schemars(extend("default" = "600s")))]
    first_token: Option<RawTime>,
    /// The time between two pieces of a reply, or off.
    #[cfg_attr(test, schemars(extend("default" = "300s")))]
    silence: Option<RawTime>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawShutdown {
    /// How long new requests are still taken after /readyz starts to fail.
    #[cfg_attr(test, schemars(extend("default" = "0s")))]
    notice: Option<RawTime>,
    /// How long open requests then get to finish.
    #[cfg_attr(test, schemars(extend("default" = "25s")))]
    drain: Option<RawTime>,
}

const MIN_DEADLINE: Duration = Duration::from_millis(10);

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
            // Clients and load balancers keep idle connections for less, so they are the ones who close.
            idle: Duration::from_secs(620),
            connect: Duration::from_secs(2),
            first_token: Some(Duration::from_secs(600)),
            silence: Some(Duration::from_secs(300)),
        }
    }
}

impl RawLimits {
    pub fn build(&self) -> Result<Limits, BuildError> {
        let default = Limits::default();
        let size = |raw, min: u64, max: u64, default: usize| {
            let bytes = parse_optional(raw, |text| size(text, min, max))?;
            Ok::<_, BuildError>(bytes.map_or(default, |bytes| bytes.try_into().unwrap_or(usize::MAX)))
        };
        let limits = Limits {
            body: size(&self.body, 1 << 10, 1 << 30, default.body)?,
            bodies: size(&self.bodies, 1 << 10, 1 << 40, default.bodies)?,
            // Less would not hold an ordinary token and cookies.
            headers: size(&self.headers, 8 << 10, 1 << 20, default.headers)?,
            event: size(&self.event, 1 << 10, 1 << 30, default.event)?,
            connections: positive_count(&self.connections)?
                .map_or(default.connections, |count| count as usize),
            streams: positive_count(&self.streams)?.unwrap_or(default.streams),
        };
        if let Some(bodies) = &self.bodies
            && limits.bodies < limits.body
        {
            let body = Size(limits.body as u64);
            let message = format!("bodies must have room for one body of {body}; raise it, or lower body");
            return Err(BuildError::at(bodies, message));
        }
        Ok(limits)
    }
}

impl RawDeadlines {
    pub fn build(&self) -> Result<Deadlines, BuildError> {
        let default = Deadlines::default();
        let time = |text: &str| time(text, MIN_DEADLINE);
        let time_or_off = |text: &str| time_or_off(text, MIN_DEADLINE);
        Ok(Deadlines {
            read: parse_optional(&self.read, time)?.unwrap_or(default.read),
            idle: parse_optional(&self.idle, time)?.unwrap_or(default.idle),
            connect: parse_optional(&self.connect, time)?.unwrap_or(default.connect),
            first_token: parse_optional(&self.first_token, time_or_off)?.unwrap_or(default.first_token),
            silence: parse_optional(&self.silence, time_or_off)?.unwrap_or(default.silence),
        })
    }
}

impl RawShutdown {
    pub fn build(&self) -> Result<Shutdown, BuildError> {
        let time = |text: &str| time(text, Duration::ZERO);
        Ok(Shutdown {
            notice: parse_optional(&self.notice, time)?.unwrap_or_default(),
            // Kubernetes kills a pod 30 s after SIGTERM, unless it was told otherwise.
            drain: parse_optional(&self.drain, time)?.unwrap_or(Duration::from_secs(25)),
        })
    }
}
