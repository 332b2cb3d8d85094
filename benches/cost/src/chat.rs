//! The requests: conversations of varied text, three quarters history and then a tail of their own.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use fastrand::Rng;
use memchr::memmem;

pub const MODEL: &str = "qwen3";
pub const KEY: &str = "sk-local-test-only-batch";
/// It stands for the request's number, in its user and at the start of its tail.
const PLACEHOLDER: &str = "############";
const WORDS: &str = "the of and to in is that for it with as was on be at by this have from or one had not but what \
    all were when we there can an your which their said if do will each about how up out them then many some so \
    these would other into has more two like see time could no make than first been its who now people my made \
    over think request function return value cache token engine because between different following important \
    configuration performance understand 2048 0.95 (see) [1] {x} a/b x=y+1; done. however, why?";
/// One word in seven is one of these, which are written as they stand in JSON.
const ESCAPED: [&str; 6] = [r"\n", r"\n", r"\n\n", r"\n\t", r#"\"quoted\""#, r"C:\\dir"];
/// One word in twenty-five is one of these.
const NON_ASCII: [&str; 7] = ["café", "naïve", "größer", "日本語", "привет", "—", "🙂"];

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

pub struct ChatRequest {
    request: Vec<u8>,
    placeholders: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ChatKind {
    Plain,
    /// Each request has a seed of its own, so that no two have the same parameters.
    Seeded,
    Streamed,
}

struct TextGenerator {
    rng: Rng,
    words: Vec<&'static str>,
    /// Whether it writes `\u00e9` for `é`, as Python's `json.dumps` does.
    ascii_only: bool,
}

impl ChatRequest {
    /// Makes a request with a body of about `size` bytes. Every second conversation escapes what is not ASCII.
    pub fn new(conversation: usize, size: usize, kind: ChatKind) -> Self {
        let rng = Rng::with_seed((size + conversation) as u64);
        let words = WORDS.split(' ').collect();
        let mut generator = TextGenerator { rng, words, ascii_only: conversation % 2 == 1 };
        let stream = kind == ChatKind::Streamed;
        let seed =
            if kind == ChatKind::Seeded { format!(r#","seed":1{PLACEHOLDER}"#) } else { String::new() };
        let end = format!(r#"],"temperature":0.9,"top_k":40,"max_tokens":512,"stream":{stream}{seed}}}"#);
        let mut body = format!(r#"{{"model":"{MODEL}","messages":["#);
        for role in ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle()) {
            let Some(room) = (size * 3 / 4).checked_sub(body.len()) else { break };
            let length = generator.rng.usize(100..(size / 4).min(4000)).min(room);
            body += &format!(r#"{{"role":"{role}","content":"{}"}},"#, generator.text(length));
        }
        body += &format!(r#"{{"role":"user","content":"{PLACEHOLDER} "#);
        body += &generator.text(size.saturating_sub(body.len() + end.len()));
        body += &format!(r#""}}{end}"#);
        let request = format!(
            "POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\nuser-agent: cost\r\naccept: application/json\r\n\
             authorization: Bearer {KEY}\r\ncontent-type: application/json\r\nx-user-id: {PLACEHOLDER}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        Self {
            placeholders: memmem::find_iter(request.as_bytes(), PLACEHOLDER).collect(),
            request: request.into(),
        }
    }

    /// Returns a request that has never been sent before.
    pub fn next(&mut self) -> Result<&[u8]> {
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        for &at in &self.placeholders {
            write!(&mut self.request[at..], "{number:0width$}", width = PLACEHOLDER.len())
                .context("no room")?;
        }
        Ok(&self.request)
    }
}

impl TextGenerator {
    fn text(&mut self, length: usize) -> String {
        let mut text = String::new();
        while text.len() < length {
            let words = match self.rng.u8(..100) {
                0..4 => &NON_ASCII[..],
                4..18 => &ESCAPED[..],
                _ => &self.words,
            };
            let word = words[self.rng.usize(..words.len())];
            if self.ascii_only && !word.is_ascii() {
                text.extend(word.encode_utf16().map(escape));
            } else {
                text += word;
            }
            text.push(' ');
        }
        text
    }
}

fn escape(unit: u16) -> String {
    if unit < 0x80 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
}
