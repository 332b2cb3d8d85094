//! Hashes an answer, so that the result does not depend on how it was cut into events.

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

#[derive(Default)]
pub struct AnswerHash {
    hasher: Xxh3,
    /// The bytes of text so far.
    text_length: usize,
    /// Whether there are only token ids so far. Their closing bracket is not hashed yet.
    is_in_list: bool,
}

impl AnswerHash {
    pub fn add_text(&mut self, text: &[u8]) {
        if self.is_in_list {
            // The ids that came before were the start of this same text.
            self.clear();
        }
        self.text_length = self.text_length.saturating_add(text.len());
        self.hasher.update(text);
    }

    /// Adds token ids, given as the JSON between a list's brackets. They count only for an answer without text.
    pub fn add_token_ids(&mut self, ids: &[u8]) {
        if self.text_length == 0 {
            self.hasher.update(if self.is_in_list { b"," } else { b"[" });
            self.hasher.update(ids);
            self.is_in_list = true;
        }
    }

    pub fn clear(&mut self) {
        self.hasher.reset();
        self.text_length = 0;
        self.is_in_list = false;
    }

    /// Returns whether `text` starts with the text so far.
    pub fn is_start_of(&self, text: &[u8]) -> bool {
        self.text_length == 0
            || text.get(..self.text_length).is_some_and(|start| xxh3_64(start) == self.hasher.digest())
    }

    pub fn digest(&self) -> u64 {
        if !self.is_in_list {
            return self.hasher.digest();
        }
        let mut closed = self.hasher.clone();
        closed.update(b"]");
        closed.digest()
    }
}
