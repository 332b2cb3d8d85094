//! A request's body, read whole: against its limit, its deadline, and the memory for all bodies.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout, timeout_at};

use super::memory::{Held, Memory, Portion};
use crate::core::config::{Config, Size};
use crate::core::engine::{Cause, Failure};

/// A body on its way in.
pub struct Upload {
    body: Incoming,
    ended: bool,
    /// The client sends nothing until we ask.
    awaits_leave: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Coding {
    AsItIs,
    Gzip,
}

struct Buffer {
    bytes: Vec<u8>,
    portion: Portion,
    most: usize,
    /// Why a write failed.
    refusal: Option<Failure>,
}

/// Gives a body time for as long as it keeps coming.
struct Pace {
    start: Instant,
    received: usize,
    patience: Duration,
    most: usize,
}

/// In bytes a second, on average, once `deadlines.read` has passed.
const SLOWEST: usize = 64 << 10;
/// A refused request's body is read for so long and so far, to keep its connection.
const DISCARD: (Duration, u64) = (Duration::from_millis(50), 256 << 10);
/// One call of the decoder takes so many bytes, and gives 32 KiB at most.
const GZIP_STEP: usize = 16 << 10;

impl Coding {
    /// Takes a coding that we undo out of `headers`. Any other is refused, unless the body is `opaque`.
    pub fn take(headers: &mut HeaderMap, opaque: bool) -> Result<Self, Failure> {
        if !headers.contains_key(header::CONTENT_ENCODING) {
            return Ok(Self::AsItIs);
        }
        let all = headers.get_all(header::CONTENT_ENCODING).iter().map(|value| value.as_bytes());
        let named = String::from_utf8_lossy(&all.collect::<Vec<_>>().join(&b',')).to_lowercase();
        let coding = match named.trim() {
            "" | "identity" => Self::AsItIs,
            "gzip" | "x-gzip" => Self::Gzip,
            _ if opaque => return Ok(Self::AsItIs),
            other => {
                let message = "send the body as it is, or with `Content-Encoding: gzip`";
                return Err(Failure::new(Cause::UnknownEncoding, message).got(other));
            }
        };
        headers.remove(header::CONTENT_ENCODING);
        Ok(coding)
    }
}

impl Upload {
    pub fn new(body: Incoming, headers: &HeaderMap) -> Self {
        Self { ended: body.is_end_stream(), awaits_leave: headers.contains_key(header::EXPECT), body }
    }

    pub async fn read(
        &mut self,
        coding: Coding,
        config: &Config,
        memory: &Arc<Memory>,
    ) -> Result<Held, Failure> {
        let (limits, claimed) = (config.limits, self.body.size_hint().exact());
        let claimed = claimed.map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let mut portion = Portion::of(memory, limits.bodies);
        // Before the client sends it, if it cannot fit as things are.
        match claimed {
            Some(length) if length > limits.body => return Err(too_large(limits.body)),
            Some(length) if !portion.has_room(length) => return Err(full()),
            _ => {}
        }
        let mut pace =
            Pace { start: Instant::now(), received: 0, patience: config.deadlines.read, most: limits.body };
        if coding == Coding::Gzip {
            return Box::pin(self.inflate(pace, Buffer::new(portion, limits.body, None))).await;
        }
        let mut piece = self.next(&mut pace).await?;
        if let Some(bytes) = piece.take_if(|piece| Some(piece.len()) == claimed) {
            self.ended = true;
            return if portion.charge(bytes.len()) { Ok(portion.hold(bytes)) } else { Err(full()) };
        }
        let mut buffer = Buffer::new(portion, limits.body, claimed);
        while let Some(bytes) = piece {
            buffer.push(&bytes)?;
            // hyper can reuse its buffer once nothing points into it.
            drop(bytes);
            piece = self.next(&mut pace).await?;
        }
        Ok(buffer.finish())
    }

    /// Inflates as it arrives, and lets other tasks run between the steps.
    async fn inflate(&mut self, mut pace: Pace, buffer: Buffer) -> Result<Held, Failure> {
        let mut decoder = MultiGzDecoder::new(buffer);
        let failure = |decoder: &mut MultiGzDecoder<Buffer>| {
            let message = "the body is not whole and valid gzip, though its Content-Encoding says so";
            decoder.get_mut().refusal.take().unwrap_or_else(|| Failure::new(Cause::MalformedBody, message))
        };
        while let Some(mut piece) = self.next(&mut pace).await? {
            while !piece.is_empty() {
                let taken =
                    decoder.write(&piece[..piece.len().min(GZIP_STEP)]).ok().filter(|taken| *taken > 0);
                piece.advance(taken.ok_or_else(|| failure(&mut decoder))?);
                tokio::task::yield_now().await;
            }
        }
        decoder.try_finish().map_err(|_| failure(&mut decoder))?;
        Ok(decoder.get_mut().finish())
    }

    async fn next(&mut self, pace: &mut Pace) -> Result<Option<Bytes>, Failure> {
        while !self.ended {
            match timeout_at(pace.deadline(), self.body.frame()).await.map_err(|_| pace.too_slow())? {
                None => self.ended = true,
                Some(Err(_)) => {
                    return Err(Failure::new(Cause::BodyBroken, "the body broke off before its end"));
                }
                Some(Ok(frame)) => {
                    let Ok(piece) = frame.into_data() else { continue };
                    pace.received += piece.len();
                    return if pace.received > pace.most {
                        Err(too_large(pace.most))
                    } else {
                        Ok(Some(piece))
                    };
                }
            }
        }
        Ok(None)
    }

    /// Over HTTP/2, dropping it would reset the stream, and clients that still send would lose our reply.
    pub fn discard_later(mut self, deadline: Duration) {
        if !self.ended {
            tokio::spawn(timeout(
                deadline,
                async move { while let Some(Ok(_)) = self.body.frame().await {} },
            ));
        }
    }

    /// Reads the rest if it is small and at hand. Says whether the connection is fit for another request.
    pub async fn discard(mut self) -> bool {
        let (time, bytes) = DISCARD;
        if self.ended || self.awaits_leave || self.body.size_hint().upper().is_none_or(|rest| rest > bytes) {
            return self.ended;
        }
        let rest = async {
            while self.body.frame().await.transpose().ok()?.is_some() {}
            Some(())
        };
        timeout(time, rest).await == Ok(Some(()))
    }
}

impl Pace {
    fn deadline(&self) -> Instant {
        let earned = Duration::from_secs_f64(self.received as f64 / SLOWEST as f64);
        Instant::now().min(self.start + earned) + self.patience
    }

    fn too_slow(&self) -> Failure {
        let (patience, slowest) = (self.patience, Size(SLOWEST as u64));
        let message = format!("the body paused for {patience:?}, or fell that far behind {slowest} a second");
        Failure::new(Cause::BodyTooSlow, message)
    }
}

impl Buffer {
    /// Without room for the `claimed` length, it grows as the bytes come.
    fn new(mut portion: Portion, most: usize, claimed: Option<usize>) -> Self {
        let room = claimed.filter(|length| portion.reserve(*length));
        Self { bytes: Vec::with_capacity(room.unwrap_or(0)), portion, most, refusal: None }
    }

    fn push(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if bytes.len() > self.most - self.bytes.len() {
            return Err(too_large(self.most));
        } else if !self.portion.charge(bytes.len()) {
            return Err(full());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&mut self) -> Held {
        self.portion.hold(std::mem::take(&mut self.bytes).into())
    }
}

impl Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.refusal = self.push(bytes).err();
        if self.refusal.is_none() { Ok(bytes.len()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn full() -> Failure {
    Failure::new(Cause::Overloaded, "the gateway holds all the bodies that it can; try again")
}

pub fn too_large(most: usize) -> Failure {
    Failure::new(Cause::BodyTooLarge, format!("the body is over {}", Size(most as u64)))
}
