//! Decodes a zstd body in small steps, and charges the decoder's own memory to the budget.

use bytes::{Buf, Bytes};
use zstd::zstd_safe::{self, DCtx, DParameter, InBuffer, OutBuffer};

use crate::core::config::Size;
use crate::core::engine::{Cause, Failure};
use crate::proxy::gateway::body_budget::MemoryReservation;

/// The sender chooses how much of the output the decoder keeps. RFC 9659 limits that to 8 MiB in HTTP.
const MAX_WINDOW_LOG: u32 = 23;
/// One step gives so many bytes at most.
const STEP: usize = 32 << 10;

pub struct ZstdDecoder {
    context: DCtx<'static>,
    output: Vec<u8>,
    is_between_frames: bool,
    /// The bytes that have gone in and come out. The decoder has written no more than that to its buffers.
    handled: usize,
    reservation: MemoryReservation,
    charged: usize,
}

impl ZstdDecoder {
    pub fn new(reservation: MemoryReservation) -> Result<Self, Failure> {
        let mut context = DCtx::try_create().ok_or_else(|| reservation.refusal())?;
        context.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG)).map_err(failure)?;
        let output = Vec::with_capacity(STEP);
        Ok(Self { context, output, is_between_frames: false, handled: 0, reservation, charged: 0 })
    }

    /// Takes some bytes from the front of `input`, and returns the output, which may be empty.
    pub fn step(&mut self, input: &mut Bytes) -> Result<&[u8], Failure> {
        self.output.clear();
        let mut source = InBuffer::around(input);
        let wanted = self.context.decompress_stream(&mut OutBuffer::around(&mut self.output), &mut source);
        self.is_between_frames = wanted.map_err(failure)? == 0;
        let taken = source.pos();
        input.advance(taken);

        // A window that a frame only claims is address space, so it must not keep other bodies out.
        self.handled += taken + self.output.len();
        let growth = self.context.sizeof().min(self.handled).saturating_sub(self.charged);
        self.charged += growth;
        if self.reservation.charge(growth) { Ok(&self.output) } else { Err(self.reservation.refusal()) }
    }

    /// Returns whether another step may give output without more input.
    pub fn may_hold_output(&self) -> bool {
        !self.is_between_frames && self.output.len() == self.output.capacity()
    }

    /// Fails unless the body has ended with a whole frame.
    pub fn finish(self) -> Result<(), Failure> {
        if self.is_between_frames { Ok(()) } else { Err(not_zstd()) }
    }
}

fn failure(code: zstd_safe::ErrorCode) -> Failure {
    // The safe interface tells its errors apart only by their text.
    if !zstd_safe::get_error_name(code).contains("too much memory") {
        return not_zstd();
    }
    let most = Size(1 << MAX_WINDOW_LOG);
    let message =
        format!("the body's zstd window is over {most}; compress it at level 19 or lower, without --long");
    Failure::new(Cause::MalformedBody, message)
}

fn not_zstd() -> Failure {
    Failure::new(
        Cause::MalformedBody,
        "the body is not whole and valid zstd, though its Content-Encoding says so",
    )
}
