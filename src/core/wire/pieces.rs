//! A body in pieces that go out in one vectored write, so that editing it copies none of the prompt.

use std::io::IoSlice;

use bytes::{Buf, Bytes};

/// A sequence of byte buffers that reads as one.
#[derive(Clone, Debug, Default)]
pub struct Pieces {
    /// The next piece, which is empty only if the whole body is.
    first: Bytes,
    /// The other pieces in reverse order. None is empty.
    rest: Vec<Bytes>,
}

impl Pieces {
    /// Returns the body as one buffer, and copies it only if it has several pieces.
    pub fn joined(&self) -> Bytes {
        if self.rest.is_empty() { self.first.clone() } else { self.clone().copy_to_bytes(self.remaining()) }
    }

    fn iter(&self) -> impl Iterator<Item = &Bytes> {
        std::iter::once(&self.first).chain(self.rest.iter().rev())
    }
}

impl From<Bytes> for Pieces {
    fn from(first: Bytes) -> Self {
        Self { first, rest: Vec::new() }
    }
}

impl From<Vec<Bytes>> for Pieces {
    fn from(mut rest: Vec<Bytes>) -> Self {
        rest.retain(|piece| !piece.is_empty());
        rest.reverse();
        Self { first: rest.pop().unwrap_or_default(), rest }
    }
}

impl Buf for Pieces {
    fn remaining(&self) -> usize {
        self.iter().map(Bytes::len).sum()
    }

    fn chunk(&self) -> &[u8] {
        &self.first
    }

    fn chunks_vectored<'a>(&'a self, slots: &mut [IoSlice<'a>]) -> usize {
        let pieces = self.iter().filter(|piece| !piece.is_empty());
        slots.iter_mut().zip(pieces).map(|(slot, piece)| *slot = IoSlice::new(piece)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while count >= self.first.len()
            && let Some(next) = self.rest.pop()
        {
            count -= std::mem::replace(&mut self.first, next).len();
        }
        self.first.advance(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_may_stop_anywhere() {
        for written in 0..=6 {
            let mut pieces = Pieces::from(["", "ab", "", "c", "def"].map(Bytes::from).to_vec());
            pieces.advance(written);
            let mut slots = [IoSlice::new(&[]); 4];
            let filled = pieces.chunks_vectored(&mut slots);
            let offered: Vec<u8> = slots[..filled].iter().flat_map(|slot| slot.to_vec()).collect();
            assert_eq!(offered, b"abcdef"[written..]);
            assert_eq!(pieces.joined(), offered);
            assert_eq!(pieces.chunk().is_empty(), written == 6);
        }
    }
}
