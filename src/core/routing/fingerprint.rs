//! A prompt as a chain of hashed blocks, so that equal prefixes have equal hashes. It needs no
//! tokenizer: it hashes the text, however it is escaped, in the order in which templates lay it out.

mod chain;
mod layout;

use layout::PromptLayout;

use crate::core::wire::json::Object;

/// A prompt as a chain of blocks. Two prompts share as many leading blocks as they share text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint {
    pub(super) blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Block {
    /// The hash of the whole prompt up to this block's end.
    pub hash: u64,
    /// The length of the prompt up to this block's end, in bytes.
    pub end: u64,
}

/// The bytes to the token that are assumed before any are learnt.
pub const BYTES_PER_TOKEN: u64 = 4;
/// The body's members that keep caches apart, or change a prompt from its first token. `chat_template_kwargs` is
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
    /// Returns the fingerprint of a request's prompt.
    ///
    /// `parts` are the paths of the fields that make up the prompt. On vLLM, `model` also names the adapter.
    /// `salt` is the gateway's cache salt, which the engine gets beside the client's.
    pub fn of(body: &Object, parts: &[&str], model: &str, salt: &str) -> Self {
        let mut layout = PromptLayout::new();
        layout.chain.seed(model.as_bytes());
        layout.chain.seed(salt.as_bytes());
        for name in SEEDS {
            if let Some(value) = body.get(name) {
                layout.seed(name, value);
            }
        }
        for name in parts {
            if let Some(part) = body.at(name)
                && !SEEDS.contains(name)
            {
                layout.write_part(name, part);
            }
        }
        Self { blocks: layout.chain.finish() }
    }

    /// Returns the fingerprint with these blocks. Each is a hash, and the bytes of prompt up to its end.
    pub fn from_blocks(blocks: impl IntoIterator<Item = (u64, u64)>) -> Self {
        Self { blocks: blocks.into_iter().map(|(hash, end)| Block { hash, end }).collect() }
    }

    /// Returns the blocks in the form that [`Self::from_blocks`] takes.
    pub fn to_blocks(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.blocks.iter().map(|block| (block.hash, block.end))
    }

    /// Returns an estimate of the prompt's tokens that is the same for every model.
    pub fn rough_tokens(&self) -> u64 {
        self.bytes(self.blocks.len()).div_ceil(BYTES_PER_TOKEN)
    }

    /// Returns the bytes that the blocks take.
    pub fn heap_size(&self) -> usize {
        self.blocks.capacity() * size_of::<Block>()
    }

    /// Returns the hash of the whole prompt, or `None` if it is empty.
    pub fn hash(&self) -> Option<u64> {
        self.blocks.last().map(|block| block.hash)
    }

    /// Returns the bytes of the whole prompt.
    pub fn prompt_bytes(&self) -> u64 {
        self.bytes(self.blocks.len())
    }

    /// Returns the bytes in the first `depth` blocks.
    pub(super) fn bytes(&self, depth: usize) -> u64 {
        self.blocks[..depth].last().map_or(0, |block| block.end)
    }
}

#[cfg(test)]
mod tests;
