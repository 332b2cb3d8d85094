//! Lays a request's prompt out as one stream of bytes, much as a chat template would.
//!
//! Two spellings that reach the template alike give the same stream, and any others give different
//! ones: strings keep their quotes, and the marks between them are bytes that UTF-8 never holds.

use xxhash_rust::xxh3::Xxh3;

use super::BYTES_PER_TOKEN;
use super::chain::ChainBuilder;
use crate::core::wire::json::{Json, Kind, Member, Object};

/// The length that an image, a clip or a file counts as, because its bytes say nothing of its tokens.
const MEDIA_BYTES: u64 = 1024 * BYTES_PER_TOKEN;
/// This is deeper than any API nests its messages. What lies below is laid out as plain JSON.
const MAX_DEPTH: usize = 8;
/// Claude Code opens its system prompt with this line, and changes the rest of it with each request.
const BILLING_LINE: &[u8] = b"x-anthropic-billing-header";

// The marks between strings.
const OPEN: u8 = 0xFF;
const CLOSE: u8 = 0xFE;
const MEMBER: u8 = 0xFD;
const DATA: u8 = 0xFC;
const MEDIA: u8 = 0xFB;

// A message's known members are written in the order of these slots, whatever their order in the body.
const ROLE: usize = 0;
const TYPE: usize = 1;
const TEXT: usize = 6;
const CONTENT: usize = 7;
const FUNCTION: usize = 10;
const SLOTS: usize = 12;

/// How a chat template uses a member of a message.
#[derive(Clone, Copy, PartialEq)]
enum MemberUse {
    /// The member holds text or more parts, and goes in this slot.
    Slot(usize),
    /// The member is shown as JSON with its keys in the order given, as a tool's schema is.
    Data,
    Media,
    /// The member never reaches the prompt.
    Skipped,
}

impl MemberUse {
    #[inline(always)]
    fn of(name: &str) -> Self {
        Self::Slot(match name {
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
            // `cache_control` moves from turn to turn. Clients copy the others from a reply into the next request.
            "cache_control" => Self::Skipped,
            "annotations" | "citations" | "logprobs" | "signature" | "status" | "index" => Self::Skipped,
            "parsed" | "parsed_arguments" | "provider_specific_fields" => Self::Skipped,
            "image" | "images" | "image_url" | "image_data" | "image_embeds" | "source" => Self::Media,
            "input_audio" | "audio_url" | "audio_data" | "audio_embeds" | "video_url" => Self::Media,
            "video_data" | "file" | "file_id" | "file_url" | "file_data" | "multimodal_data" => Self::Media,
            "prompt_embeds" | "input_embeds" | "features" => Self::Media,
            _ => Self::Data,
        }
    }
}

/// Writes the parts of a prompt into a chain.
pub struct PromptLayout {
    pub chain: ChainBuilder,
    in_system_prompt: bool,
}

impl PromptLayout {
    pub fn new() -> Self {
        Self { chain: ChainBuilder::new(), in_system_prompt: false }
    }

    /// Mixes in a member of the body that keeps caches apart.
    pub fn seed(&mut self, name: &str, value: Json) {
        if !is_empty(value) {
            self.chain.seed(name.as_bytes());
            self.chain.seed(&digest(value).to_le_bytes());
        }
    }

    /// Writes a member of the body that is part of the prompt.
    pub fn write_part(&mut self, name: &str, part: Json) {
        if is_empty(part) {
            return;
        }
        self.chain.seed(name.as_bytes());
        self.in_system_prompt = matches!(name, "system" | "instructions");
        if MemberUse::of(name) == MemberUse::Media {
            return self.write_media(part);
        }
        if let Some(ids) = part.token_ids() {
            return self.write_token_ids(ids);
        }
        if name == "input" && part.kind() == Kind::String {
            return self.write_user_message(part);
        }
        if part.kind() != Kind::Array {
            return self.write_value(part, 0);
        }
        for item in part.items() {
            match name {
                "tools" | "functions" => self.write_value(item, 0),
                "documents" => self.write_data(item),
                _ => {
                    // The item is a message, or one prompt of a batch.
                    match item.token_ids() {
                        Some(ids) => self.write_token_ids(ids),
                        None => self.write_value(item, 0),
                    }
                    self.chain.end_message();
                }
            }
        }
    }

    #[inline(always)]
    fn write_value(&mut self, json: Json, depth: usize) {
        match json.kind() {
            Kind::String if self.in_system_prompt && may_have_billing_line(json) => {
                self.write_without_billing_line(json)
            }
            Kind::String => json.canonical(|bytes| self.chain.write(bytes)),
            Kind::Object if depth < MAX_DEPTH => self.write_object(json, depth + 1),
            Kind::Array if depth < MAX_DEPTH => self.write_list(json, depth + 1),
            _ => self.write_data(json),
        }
    }

    /// Writes a bare `input` string as the user's message that the next turn will make of it.
    fn write_user_message(&mut self, text: Json) {
        self.chain.write(&[OPEN, MEMBER, ROLE as u8]);
        self.chain.write(b"\"user\"");
        self.chain.write(&[MEMBER, CONTENT as u8]);
        self.write_value(text, 0);
        self.chain.write(&[CLOSE]);
        self.chain.end_message();
    }

    fn write_list(&mut self, list: Json, depth: usize) {
        for item in list.items() {
            self.write_value(item, depth);
        }
    }

    /// Writes a string without its billing line. Proxies join that line to the text that follows it.
    fn write_without_billing_line(&mut self, text: Json) {
        let mut quoted = Vec::with_capacity(text.raw().len());
        text.canonical(|bytes| quoted.extend_from_slice(bytes));
        if !quoted[1..].starts_with(BILLING_LINE) {
            self.chain.write(&quoted);
        } else if let Some(end) = memchr::memmem::find(&quoted, b"\\n") {
            self.chain.write(b"\"");
            self.chain.write(&quoted[end + 2..]);
        }
    }

    /// Writes a message, one of its parts, a tool or a call.
    fn write_object(&mut self, json: Json, depth: usize) {
        let mut slots = [json; SLOTS];
        // Each slot that holds a value has its bit set here.
        let mut filled = 0_u16;
        let mut others = Vec::new();
        for member in json.members() {
            match MemberUse::of(&member.name) {
                MemberUse::Slot(slot) => {
                    let is_present = !(is_empty(member.value) || slot == TYPE && is_implied(member.value));
                    slots[slot] = member.value;
                    filled = filled & !(1 << slot) | u16::from(is_present) << slot;
                }
                MemberUse::Skipped => {}
                _ if others.len() == Object::MAX_MEMBERS => return self.write_data(json),
                _ => others.push(member),
            }
        }
        let role = (filled & 1 << ROLE != 0).then_some(slots[ROLE]);
        if !others.is_empty() {
            normalise_members(&mut others, role.is_some());
        }
        if filled == 1 << TEXT && others.is_empty() && slots[TEXT].kind() == Kind::String {
            return self.write_value(slots[TEXT], depth);
        }
        let was_in_system_prompt = self.in_system_prompt;
        self.in_system_prompt |= matches!(role.and_then(Json::str).as_deref(), Some("system" | "developer"));
        self.chain.write(&[OPEN]);
        while filled != 0 {
            let slot = filled.trailing_zeros() as usize;
            filled &= filled - 1;
            self.chain.write(&[MEMBER, slot as u8]);
            match slots[slot] {
                // A tool's result may be any object, whose keys mean nothing to us.
                value if value.kind() == Kind::Object && slot != FUNCTION => self.write_data(value),
                value => self.write_value(value, depth),
            }
        }
        for member in &others {
            self.write_other(member);
        }
        self.chain.write(&[CLOSE]);
        self.in_system_prompt = was_in_system_prompt;
    }

    fn write_other(&mut self, member: &Member) {
        self.chain.write(&[MEMBER]);
        member.key.canonical(|bytes| self.chain.write(bytes));
        if MemberUse::of(&member.name) == MemberUse::Media {
            self.write_media(member.value)
        } else {
            self.write_data(member.value)
        }
    }

    fn write_data(&mut self, json: Json) {
        self.chain.write(&[DATA]);
        json.canonical(|bytes| self.chain.write(bytes));
    }

    fn write_media(&mut self, json: Json) {
        // Embeddings come as numbers, and are one thing.
        let is_list =
            json.items().next().is_some_and(|first| matches!(first.kind(), Kind::String | Kind::Object));
        if is_list {
            for item in json.items() {
                self.write_media_item(item);
            }
        } else {
            self.write_media_item(json);
        }
    }

    fn write_media_item(&mut self, item: Json) {
        self.chain.write(&[MEDIA]);
        self.chain.write_digest(digest(item), MEDIA_BYTES);
    }

    /// Writes token ids so that each counts as one token.
    fn write_token_ids(&mut self, ids: impl Iterator<Item = u32>) {
        const _: () = assert!(size_of::<u32>() as u64 == BYTES_PER_TOKEN);
        self.chain.seed(b"token ids");
        for id in ids {
            self.chain.write(&id.to_le_bytes());
        }
    }
}

/// Puts members in one order, and keeps those that count: the last of each name, if it is not empty.
fn normalise_members(members: &mut Vec<Member>, in_message: bool) {
    members.reverse();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members.dedup_by(|a, b| a.name == b.name);
    members.retain(|member| !(is_empty(member.value) || in_message && member.name == "id"));
}

/// Returns a hash of a value. The order of an object's own members makes no difference.
fn digest(json: Json) -> u64 {
    let of_values = |values: &[Json]| {
        let mut hasher = Xxh3::new();
        for value in values {
            value.canonical(|bytes| hasher.update(bytes));
        }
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

/// Returns whether this value of `type` follows from the other members.
fn is_implied(kind: Json) -> bool {
    matches!(kind.str().as_deref(), Some("text" | "input_text" | "output_text" | "message" | "function"))
}

/// Returns whether a string starts with [`BILLING_LINE`], or could once its escapes are decoded.
#[inline(always)]
fn may_have_billing_line(text: Json) -> bool {
    let differing = text.raw().bytes().skip(1).zip(BILLING_LINE.iter()).find(|(got, wanted)| got != *wanted);
    matches!(differing, None | Some((b'\\', _)))
}
