//! A prompt as a chain of hashed blocks, so that equal prefixes have equal hashes. It needs no
//! tokenizer: it hashes the text, however it is escaped, in the order in which templates lay it out.

mod chain;
mod layout;

use layout::Layout;

use crate::core::wire::json::Object;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint {
    pub(super) blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Block {
    /// Of the whole prompt up to this block's end.
    pub hash: u64,
    /// The bytes of prompt up to there.
    pub end: u64,
}

pub const BYTES_PER_TOKEN: u64 = 4;
/// Members that keep caches apart, or change a prompt from its first token. `chat_template_kwargs` is
/// not one: it mostly changes the end, and a false miss costs more than a false hit.
const SEEDS: [&str; 7] = [
    "cache_salt",
    "extra_key",
    "lora_path",
    "lora",
    "chat_template",
    "previous_response_id",
    "session_params",
];

impl Fingerprint {
    /// `parts` name the body's members that make up the prompt. On vLLM, `model` also names the adapter.
    /// `salt` is ours, which the engine gets beside the client's.
    pub fn of(body: &Object, parts: &[&str], model: &str, salt: &str) -> Self {
        let mut layout = Layout::new();
        layout.chain.seed(model.as_bytes());
        layout.chain.seed(salt.as_bytes());
        let given = |&name| Some((name, body.get(name)?));
        SEEDS.iter().filter_map(given).for_each(|(name, value)| layout.seed(name, value));
        parts.iter().filter_map(given).for_each(|(name, part)| layout.part(name, part));
        Self { blocks: layout.chain.finish() }
    }

    /// For a prompt that is known only by its blocks: the hash of each, and the bytes up to its end.
    pub fn from_blocks(blocks: impl IntoIterator<Item = (u64, u64)>) -> Self {
        Self { blocks: blocks.into_iter().map(|(hash, end)| Block { hash, end }).collect() }
    }

    /// As [`Self::from_blocks`] takes them.
    pub fn to_blocks(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.blocks.iter().map(|block| (block.hash, block.end))
    }

    /// Stands for the whole prompt.
    pub fn hash(&self) -> Option<u64> {
        self.blocks.last().map(|block| block.hash)
    }

    /// The bytes in the first `depth` blocks.
    pub(super) fn bytes(&self, depth: usize) -> u64 {
        self.blocks[..depth].last().map_or(0, |block| block.end)
    }
}

#[cfg(test)]
mod tests;
