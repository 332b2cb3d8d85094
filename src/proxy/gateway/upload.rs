//! Reads a request's whole body, within its size limit, its deadline and the memory budget for all bodies.

mod zstd_decoder;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::{Instant, timeout, timeout_at};

use self::zstd_decoder::ZstdDecoder;
use super::body_budget::{BudgetedBytes, MemoryReservation, RequestMemory};
use crate::core::config::{Config, Size};
use crate::core::engine::{Cause, Failure};
use crate::core::request::{ContentCoding, body_too_large};

/// A request's body that is still arriving. Whatever [`Self::read`] has not taken should be given to
/// [`Self::discard`] or [`Self::discard_later`], so that the client still gets its reply.
pub struct Upload<B> {
    body: B,
    ended: bool,
    /// The client sends nothing until it gets `100 Continue`.
    expects_continue: bool,
}

/// Collects a body, and charges the buffer's capacity to the budget.
struct BodyBuffer {
    bytes: Vec<u8>,
    reservation: MemoryReservation,
    limit: usize,
    /// Whether the capacity is for a claimed length, and so is charged only as it is written to.
    is_preallocated: bool,
    /// Why the last write failed, which `io::Write` cannot say.
    write_failure: Option<Failure>,
}

/// Gives a body time for as long as it keeps coming.
struct UploadProgress {
    start: Instant,
    received: usize,
    read_deadline: Duration,
    limit: usize,
}

/// The lowest average rate, in bytes a second, at which a body may arrive once `deadlines.read` has passed.
const MIN_RATE: usize = 64 << 10;
/// A refused request's body is read for this long and this far, to keep its connection.
const DISCARD_TIME: Duration = Duration::from_millis(50);
const DISCARD_BYTES: u64 = 256 << 10;
/// One call of the decoder takes so many bytes, and gives 32 KiB at most.
const GZIP_STEP: usize = 16 << 10;
/// The decoder's window and output buffer, of 32 KiB each, and its tables.
const GZIP_STATE: usize = 80 << 10;

impl<B: Body<Data = Bytes, Error: Send> + Unpin> Upload<B> {
    pub fn new(body: B, headers: &HeaderMap) -> Self {
        Self { ended: body.is_end_stream(), expects_continue: headers.contains_key(header::EXPECT), body }
    }

    /// Reads and decodes the body. Its bytes count against `memory` until they are dropped.
    pub async fn read(
        &mut self,
        coding: ContentCoding,
        config: &Config,
        memory: &Arc<RequestMemory>,
    ) -> Result<BudgetedBytes, Failure> {
        let limits = config.limits;
        let claimed =
            self.body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let mut reservation = memory.reservation();
        // A body that cannot fit is refused before the client sends it.
        match claimed {
            Some(length) if length > limits.body => return Err(body_too_large(limits.body)),
            Some(length) if !reservation.has_room(length) => return Err(memory.refusal()),
            _ => {}
        }
        let mut progress = UploadProgress {
            start: Instant::now(),
            received: 0,
            read_deadline: config.deadlines.read,
            limit: limits.body,
        };
        match coding {
            ContentCoding::Identity => {}
            ContentCoding::Gzip => {
                let _decoder = memory.overhead(GZIP_STATE)?;
                return Box::pin(self.decode_gzip(progress, BodyBuffer::new(reservation, limits.body, None)))
                    .await;
            }
            ContentCoding::Zstd => {
                let buffer = BodyBuffer::new(reservation, limits.body, None);
                return Box::pin(self.decode_zstd(progress, buffer, memory.reservation())).await;
            }
        }
        let mut piece = self.next_piece(&mut progress).await?;
        // A body that comes in one piece needs no copy.
        if let Some(bytes) = piece.take_if(|piece| Some(piece.len()) == claimed) {
            self.ended = true;
            return if reservation.charge(bytes.len()) {
                Ok(reservation.attach_to(bytes))
            } else {
                Err(memory.refusal())
            };
        }
        let mut buffer = BodyBuffer::new(reservation, limits.body, claimed);
        while let Some(bytes) = piece {
            buffer.push(&bytes)?;
            // hyper can reuse its buffer once nothing points into it.
            drop(bytes);
            piece = self.next_piece(&mut progress).await?;
        }
        Ok(buffer.finish())
    }

    /// Inflates a gzip body as it arrives, and lets other tasks run between the steps.
    async fn decode_gzip(
        &mut self,
        mut progress: UploadProgress,
        buffer: BodyBuffer,
    ) -> Result<BudgetedBytes, Failure> {
        let mut decoder = MultiGzDecoder::new(buffer);
        let failure = |decoder: &mut MultiGzDecoder<BodyBuffer>| {
            let message = "the body is not whole and valid gzip, though its Content-Encoding says so";
            decoder
                .get_mut()
                .write_failure
                .take()
                .unwrap_or_else(|| Failure::new(Cause::MalformedBody, message))
        };
        while let Some(mut piece) = self.next_piece(&mut progress).await? {
            while !piece.is_empty() {
                match decoder.write(&piece[..piece.len().min(GZIP_STEP)]) {
                    Ok(0) | Err(_) => return Err(failure(&mut decoder)),
                    Ok(taken) => piece.advance(taken),
                }
                tokio::task::yield_now().await;
            }
        }
        decoder.try_finish().map_err(|_| failure(&mut decoder))?;
        Ok(decoder.get_mut().finish())
    }

    /// Does the same for a zstd body. `window` is charged with the decoder's own memory, until the body's end.
    async fn decode_zstd(
        &mut self,
        mut progress: UploadProgress,
        mut buffer: BodyBuffer,
        window: MemoryReservation,
    ) -> Result<BudgetedBytes, Failure> {
        let mut decoder = ZstdDecoder::new(window)?;
        while let Some(mut piece) = self.next_piece(&mut progress).await? {
            while !piece.is_empty() || decoder.may_hold_output() {
                buffer.push(decoder.step(&mut piece)?)?;
                tokio::task::yield_now().await;
            }
        }
        decoder.finish()?;
        Ok(buffer.finish())
    }

    /// Returns the next piece of the body, or `None` at its end.
    async fn next_piece(&mut self, progress: &mut UploadProgress) -> Result<Option<Bytes>, Failure> {
        while !self.ended {
            match timeout_at(progress.deadline(), self.body.frame()).await.map_err(|_| progress.too_slow())? {
                None => self.ended = true,
                Some(Err(_)) => {
                    return Err(Failure::new(Cause::BodyBroken, "the body broke off before its end"));
                }
                Some(Ok(frame)) => {
                    let Ok(piece) = frame.into_data() else { continue };
                    progress.received += piece.len();
                    return if progress.received > progress.limit {
                        Err(body_too_large(progress.limit))
                    } else {
                        Ok(Some(piece))
                    };
                }
            }
        }
        Ok(None)
    }

    /// Reads and drops the rest in a task. Over HTTP/2, dropping the body would reset the stream, and a client that
    /// still sends would lose our reply.
    pub fn discard_later(mut self, deadline: Duration)
    where
        B: Send + 'static,
    {
        if !self.ended {
            tokio::spawn(timeout(
                deadline,
                async move { while let Some(Ok(_)) = self.body.frame().await {} },
            ));
        }
    }

    /// Reads the rest if it is small and at hand. Returns whether the connection is fit for another request.
    pub async fn discard(mut self) -> bool {
        if self.ended {
            return true;
        }
        if self.expects_continue || self.body.size_hint().upper().is_none_or(|rest| rest > DISCARD_BYTES) {
            return false;
        }
        let rest = async {
            while self.body.frame().await.transpose().ok()?.is_some() {}
            Some(())
        };
        timeout(DISCARD_TIME, rest).await == Ok(Some(()))
    }
}

impl UploadProgress {
    fn deadline(&self) -> Instant {
        let earned = Duration::from_secs_f64(self.received as f64 / MIN_RATE as f64);
        Instant::now().min(self.start + earned) + self.read_deadline
    }

    fn too_slow(&self) -> Failure {
        let read_deadline = self.read_deadline;
        let slowest = Size(MIN_RATE as u64);
        let message =
            format!("the body paused for {read_deadline:?}, or fell that far behind {slowest} a second");
        Failure::new(Cause::BodyTooSlow, message)
    }
}

impl BodyBuffer {
    /// Allocates the `claimed` length at once if the budget has room. Otherwise the buffer grows as the bytes come.
    fn new(mut reservation: MemoryReservation, limit: usize, claimed: Option<usize>) -> Self {
        let mut bytes = Vec::new();
        if let Some(length) = claimed
            && reservation.preallocate(length)
        {
            bytes.reserve_exact(length);
        }
        let is_preallocated = bytes.capacity() > 0;
        Self { bytes, reservation, limit: claimed.unwrap_or(limit), is_preallocated, write_failure: None }
    }

    fn push(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if bytes.len() > self.limit - self.bytes.len() {
            return Err(body_too_large(self.limit));
        }
        let is_charged = if self.is_preallocated {
            self.reservation.charge(bytes.len())
        } else {
            self.grow_for(bytes.len())
        };
        if !is_charged {
            return Err(self.reservation.refusal());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Doubles the capacity while there is memory to spare, and else adds an eighth. Returns whether the bytes fit.
    fn grow_for(&mut self, bytes: usize) -> bool {
        let capacity = self.bytes.capacity();
        let needed = self.bytes.len() + bytes;
        if needed <= capacity {
            return true;
        }
        let [doubled, frugal] =
            [2 * capacity, capacity + capacity / 8].map(|size| size.clamp(needed, self.limit));
        let grown = if self.reservation.charge_if_spare(doubled - capacity) {
            doubled
        } else if self.reservation.charge(frugal - capacity) {
            frugal
        } else {
            return false;
        };
        self.bytes.reserve_exact(grown - self.bytes.len());
        true
    }

    fn finish(&mut self) -> BudgetedBytes {
        self.reservation.attach_to(std::mem::take(&mut self.bytes).into())
    }
}

impl Write for BodyBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_failure = self.push(bytes).err();
        if self.write_failure.is_none() { Ok(bytes.len()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
