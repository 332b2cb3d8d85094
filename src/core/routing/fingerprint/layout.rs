//! Lays a request's prompt out as one stream of bytes, much as a chat template would.
//!
//! Two spellings that reach the template alike give the same stream, and any others give different
//! ones: strings keep their quotes, and the marks between them are bytes that UTF-8 never holds.

use xxhash_rust::xxh3::Xxh3;

use super::BYTES_PER_TOKEN;
use super::chain::Chain;
use crate::core::wire::json::{Json, Kind, Member, Object};

/// An image's bytes say nothing of its tokens.
const MEDIA_BYTES: u64 = 1024 * BYTES_PER_TOKEN;
/// Deeper than any API nests its messages. What lies below is data.
const MAX_DEPTH: usize = 8;
/// Claude Code opens its system prompt with this line, and changes the rest of it with each request.
const BILLING_LINE: &[u8] = b"x-anthropic-billing-header";

const OPEN: u8 = 0xFF;
const CLOSE: u8 = 0xFE;
const MEMBER: u8 = 0xFD;
const DATA: u8 = 0xFC;
const MEDIA: u8 = 0xFB;

const ROLE: usize = 0;
const TYPE: usize = 1;
const TEXT: usize = 6;
const CONTENT: usize = 7;
const FUNCTION: usize = 10;
const PLACES: usize = 12;

/// What a member is to a template.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// Text, or more parts, at this place in a message.
    Words(usize),
    /// Shown as JSON with its keys in the order given, as a tool's schema is.
    Data,
    Media,
    Unseen,
}

impl Use {
    #[inline(always)]
    fn of(name: &str) -> Self {
        Self::Words(match name {
            "role" => ROLE,
            "type" => TYPE,
            "name" => 2,
            "reasoning" => 3,
            "reasoning_content" => 4,
            "thinking" => 5,
            "text" => TEXT,
            "content" => CONTENT,
            "summary" => 8,
            "output" => 9,
            "function" => FUNCTION,
            "tool_calls" => 11,
            _ => return Self::of_rarer(name),
        })
    }

    fn of_rarer(name: &str) -> Self {
        match name {
            // A marker that moves from turn to turn, and what clients copy from a reply into the next request.
            "cache_control" => Self::Unseen,
            "annotations" | "citations" | "logprobs" | "signature" | "status" | "index" => Self::Unseen,
            "parsed" | "parsed_arguments" | "provider_specific_fields" => Self::Unseen,
            "image" | "images" | "image_url" | "image_data" | "image_embeds" | "source" => Self::Media,
            "input_audio" | "audio_url" | "audio_data" | "audio_embeds" | "video_url" => Self::Media,
            "video_data" | "file" | "file_id" | "file_url" | "file_data" | "multimodal_data" => Self::Media,
            "prompt_embeds" | "input_embeds" | "features" => Self::Media,
            _ => Self::Data,
        }
    }
}

pub struct Layout {
    pub chain: Chain,
    in_system_prompt: bool,
}

impl Layout {
    pub fn new() -> Self {
        Self { chain: Chain::new(), in_system_prompt: false }
    }

    /// Something that keeps caches apart.
    pub fn seed(&mut self, name: &str, value: Json) {
        if !is_empty(value) {
            self.chain.seed(name.as_bytes());
            self.chain.seed(&digest(value).to_le_bytes());
        }
    }

    /// A member of the body.
    pub fn part(&mut self, name: &str, part: Json) {
        if is_empty(part) {
            return;
        }
        self.chain.seed(name.as_bytes());
        self.in_system_prompt = matches!(name, "system" | "instructions");
        if Use::of(name) == Use::Media {
            return self.media(part);
        }
        if let Some(ids) = part.token_ids() {
            return self.token_ids(ids);
        }
        if name == "input" && part.kind() == Kind::String {
            return self.user_message(part);
        }
        if part.kind() != Kind::Array {
            return self.words(part, 0);
        }
        for item in part.items() {
            match name {
                "tools" | "functions" => self.words(item, 0),
                "documents" => self.data(item),
                _ => {
                    // A message, or one prompt of a batch.
                    match item.token_ids() {
                        Some(ids) => self.token_ids(ids),
                        None => self.words(item, 0),
                    }
                    self.chain.end_message();
                }
            }
        }
    }

    #[inline(always)]
    fn words(&mut self, json: Json, depth: usize) {
        match json.kind() {
            Kind::String if self.in_system_prompt && may_be_billed(json) => self.unbilled(json),
            Kind::String => json.canonical(|bytes| self.chain.write(bytes)),
            Kind::Object if depth < MAX_DEPTH => self.object(json, depth + 1),
            Kind::Array if depth < MAX_DEPTH => self.list(json, depth + 1),
            _ => self.data(json),
        }
    }

    /// As the next turn will spell it, in a list.
    fn user_message(&mut self, text: Json) {
        self.chain.write(&[OPEN, MEMBER, ROLE as u8]);
        self.chain.write(b"\"user\"");
        self.chain.write(&[MEMBER, CONTENT as u8]);
        self.words(text, 0);
        self.chain.write(&[CLOSE]);
        self.chain.end_message();
    }

    fn list(&mut self, list: Json, depth: usize) {
        list.items().for_each(|item| self.words(item, depth));
    }

    /// A string without its billing line. Proxies join that line to the text that follows it.
    fn unbilled(&mut self, text: Json) {
        let mut quoted = Vec::with_capacity(text.raw().len());
        text.canonical(|bytes| quoted.extend_from_slice(bytes));
        if !quoted[1..].starts_with(BILLING_LINE) {
            self.chain.write(&quoted);
        } else if let Some(end) = memchr::memmem::find(&quoted, b"\\n") {
            self.chain.write(b"\"");
            self.chain.write(&quoted[end + 2..]);
        }
    }

    /// A message, one of its parts, a tool or a call.
    fn object(&mut self, json: Json, depth: usize) {
        let (mut places, mut filled, mut others) = ([json; PLACES], 0_u16, Vec::new());
        for member in json.members() {
            match Use::of(&member.name) {
                Use::Words(place) => {
                    let is_said = !(is_empty(member.value) || place == TYPE && is_implied(member.value));
                    places[place] = member.value;
                    filled = filled & !(1 << place) | u16::from(is_said) << place;
                }
                Use::Unseen => {}
                _ if others.len() == Object::MAX_MEMBERS => return self.data(json),
                _ => others.push(member),
            }
        }
        let role = (filled & 1 << ROLE != 0).then_some(places[ROLE]);
        if !others.is_empty() {
            settle(&mut others, role.is_some());
        }
        if filled == 1 << TEXT && others.is_empty() && places[TEXT].kind() == Kind::String {
            return self.words(places[TEXT], depth);
        }
        let around = self.in_system_prompt;
        self.in_system_prompt |= matches!(role.and_then(Json::str).as_deref(), Some("system" | "developer"));
        self.chain.write(&[OPEN]);
        while filled != 0 {
            let place = filled.trailing_zeros() as usize;
            filled &= filled - 1;
            self.chain.write(&[MEMBER, place as u8]);
            match places[place] {
                // A tool's result may be any object, whose keys mean nothing to us.
                value if value.kind() == Kind::Object && place != FUNCTION => self.data(value),
                value => self.words(value, depth),
            }
        }
        others.iter().for_each(|member| self.other(member));
        self.chain.write(&[CLOSE]);
        self.in_system_prompt = around;
    }

    fn other(&mut self, member: &Member) {
        self.chain.write(&[MEMBER]);
        member.key.canonical(|bytes| self.chain.write(bytes));
        if Use::of(&member.name) == Use::Media { self.media(member.value) } else { self.data(member.value) }
    }

    fn data(&mut self, json: Json) {
        self.chain.write(&[DATA]);
        json.canonical(|bytes| self.chain.write(bytes));
    }

    fn media(&mut self, json: Json) {
        // Embeddings come as numbers, and are one thing.
        let is_list =
            json.items().next().is_some_and(|first| matches!(first.kind(), Kind::String | Kind::Object));
        for item in json.items().take_while(|_| is_list).chain((!is_list).then_some(json)) {
            self.chain.write(&[MEDIA]);
            self.chain.write_digest(digest(item), MEDIA_BYTES);
        }
    }

    /// Each id weighs one token.
    fn token_ids(&mut self, ids: impl Iterator<Item = u32>) {
        const _: () = assert!(size_of::<u32>() as u64 == BYTES_PER_TOKEN);
        self.chain.seed(b"token ids");
        ids.for_each(|id| self.chain.write(&id.to_le_bytes()));
    }
}

/// Puts members in one order, and keeps those that count: the last of each name, if it says something.
fn settle(members: &mut Vec<Member>, in_message: bool) {
    members.reverse();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members.dedup_by(|a, b| a.name == b.name);
    members.retain(|member| !(is_empty(member.value) || in_message && member.name == "id"));
}

/// Whatever the order of its members, if it is an object.
fn digest(json: Json) -> u64 {
    let of_values = |values: &[Json]| {
        let mut hasher = Xxh3::new();
        values.iter().for_each(|value| value.canonical(|bytes| hasher.update(bytes)));
        hasher.digest()
    };
    match json.kind() {
        Kind::Object => {
            json.members().map(|member| of_values(&[member.key, member.value])).fold(0, u64::wrapping_add)
        }
        _ => of_values(&[json]),
    }
}

#[inline(always)]
fn is_empty(json: Json) -> bool {
    match json.raw().as_bytes() {
        [b'"', b'"'] | [b'n', ..] => true,
        [b'[', inner @ ..] => inner.trim_ascii_start() == b"]",
        _ => false,
    }
}

/// A `type` that the other members already give away.
fn is_implied(kind: Json) -> bool {
    matches!(kind.str().as_deref(), Some("text" | "input_text" | "output_text" | "message" | "function"))
}

/// Whether a string starts with [`BILLING_LINE`], or could once its escapes are decoded.
#[inline(always)]
fn may_be_billed(text: Json) -> bool {
    let differing = text.raw().bytes().skip(1).zip(BILLING_LINE.iter()).find(|(got, wanted)| got != *wanted);
    matches!(differing, None | Some((b'\\', _)))
}
