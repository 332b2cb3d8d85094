//! A prompt as a chain of hashed blocks, so that equal prefixes have equal hashes. It needs no
//! tokenizer: it hashes the decoded text, in the order in which templates lay it out.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::wire::json::{Json, Kind, Object};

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
/// What lies beyond goes into the last block.
const MAX_BLOCKS: usize = 2048;
const MAX_DEPTH: usize = 8;
/// An image's bytes say nothing of its tokens.
const MEDIA_BYTES: u64 = 1024 * BYTES_PER_TOKEN;
const MEDIA: [&str; 8] =
    ["image_url", "image", "input_image", "input_audio", "audio_url", "video_url", "file", "document"];

impl Fingerprint {
    /// `parts` name the body's members that make up the prompt.
    pub fn of(body: &Object, parts: &[&str], model: &str) -> Self {
        let mut chain = Chain { hash: xxh3_64_with_seed(model.as_bytes(), 0), ..Chain::default() };
        for key in
            ["cache_salt", "extra_key", "lora_path"].into_iter().filter_map(|name| body.at(name)?.bytes())
        {
            chain.hash = xxh3_64_with_seed(&key, chain.hash);
        }
        for part in parts.iter().filter_map(|name| body.at(name)) {
            for item in part.items().chain((part.kind() != Kind::Array).then_some(part)) {
                chain.value(item, 0);
                // A block ends with each message, so that the next turn extends the chain.
                if item.kind() != Kind::Number {
                    chain.cut();
                }
            }
            chain.cut();
        }
        Self { blocks: chain.blocks }
    }

    /// For a prompt that is known only by its blocks: the hash of each, and the bytes up to its end.
    #[cfg_attr(not(test), expect(dead_code, reason = "for the simulator"))]
    pub fn from_blocks(blocks: impl IntoIterator<Item = (u64, u64)>) -> Self {
        Self { blocks: blocks.into_iter().map(|(hash, end)| Block { hash, end }).collect() }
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

#[derive(Default)]
struct Chain {
    blocks: Vec<Block>,
    open: Vec<u8>,
    hash: u64,
    end: u64,
}

impl Chain {
    fn value(&mut self, json: Json, depth: usize) {
        match (json.kind(), json.bytes()) {
            (_, Some(text)) => self.text(&text),
            (Kind::Null, _) => {}
            (Kind::Number, _) if depth == 0 => {
                self.text(&(json.u64().unwrap_or_default() as u32).to_le_bytes())
            }
            (Kind::Array, _) if depth < MAX_DEPTH => json
                .items()
                .for_each(|item| self.value(item, depth + usize::from(item.kind() != Kind::Number))),
            (Kind::Object, _) if depth < MAX_DEPTH => self.object(json, depth + 1),
            _ => self.text(json.raw().as_bytes()),
        }
    }

    fn object(&mut self, json: Json, depth: usize) {
        let Some(object) = Object::of(json) else { return self.text(json.raw().as_bytes()) };
        // `cache_control` moves from turn to turn, and reaches no template.
        let members = object
            .members()
            .iter()
            .filter(|member| !["role", "type", "cache_control"].contains(&&*member.name));
        if object.at("type").and_then(Json::str).is_some_and(|kind| MEDIA.contains(&&*kind)) {
            members
                .for_each(|member| self.hash = xxh3_64_with_seed(member.value.raw().as_bytes(), self.hash));
            self.end += MEDIA_BYTES;
            return self.text(b"\0");
        }
        object
            .at("role")
            .into_iter()
            .chain(members.map(|member| member.value))
            .for_each(|value| self.value(value, depth));
    }

    fn text(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            // Small blocks tell short prompts apart; larger ones keep long prompts cheap.
            let size = 256 << (self.blocks.len() / 256).min(4);
            let (head, rest) = text.split_at(text.len().min(size - self.open.len()));
            self.open.extend(head);
            text = rest;
            if self.open.len() == size {
                self.cut();
            }
        }
    }

    fn cut(&mut self) {
        if self.open.is_empty() {
            return;
        }
        self.hash = xxh3_64_with_seed(&self.open, self.hash);
        self.end += self.open.len() as u64;
        self.open.clear();
        self.blocks.truncate(MAX_BLOCKS - 1);
        self.blocks.push(Block { hash: self.hash, end: self.end });
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn of(body: &str) -> Fingerprint {
        let body = Object::of(Json::parse(body.as_bytes()).unwrap()).unwrap();
        Fingerprint::of(&body, &["tools", "messages", "prompt"], "m")
    }

    #[test]
    fn the_same_conversation_has_one_fingerprint_however_it_is_written() {
        let plain = of(r#"{"tools":[{"name":"f"}],"messages":[{"role":"user","content":"é/"}]}"#);
        let other = r#"{"temperature":1,"messages":[{"content":[{"text":"\u00e9\/","type":"text","cache_control":{"type":"ephemeral"}}],
            "name":null,"role":"user"}],"tools":[{"name":"f"}]}"#;
        assert_eq!(plain, of(other));
    }

    #[test]
    fn the_next_turn_extends_the_chain_and_a_salt_breaks_it() {
        let first = r#"{"messages":[{"role":"user","content":"Hi"}]}"#;
        let second = of(&first.replace("}]", r#"},{"role":"assistant","content":"Hello"}]"#));
        assert!(second.blocks.starts_with(&of(first).blocks) && second.blocks.len() == 2);
        assert_ne!(of(&first.replace("]}", r#"],"cache_salt":"a"}"#)), of(first));
    }

    #[test]
    fn token_ids_weigh_one_token_each_and_an_image_a_fixed_amount() {
        for ids in [r#"{"prompt":[1,22,33333]}"#, r#"{"prompt":[[1,22,33333]]}"#] {
            assert_eq!(of(ids).bytes(1), 3 * BYTES_PER_TOKEN);
        }
        let image = |data: &str| {
            of(&format!(r#"{{"messages":[{{"content":[{{"type":"image_url","image_url":"{data}"}}]}}]}}"#))
        };
        assert_eq!(image("a").bytes(1), image(&"b".repeat(99_999)).bytes(1));
        assert_ne!(image("a").hash(), image("b").hash());
    }

    #[test]
    fn a_huge_prompt_has_a_bounded_chain_that_still_covers_its_end() {
        let huge = |last: &str| of(&format!(r#"{{"messages":[{}"{last}"]}}"#, "\"x\",".repeat(5000)));
        assert_eq!(huge("a").blocks.len(), MAX_BLOCKS);
        assert_ne!(huge("a").hash(), huge("b").hash());
    }
}
