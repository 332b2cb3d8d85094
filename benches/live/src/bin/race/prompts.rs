//! A trace's request as a chat request. Blocks with the same hash have the same text.

use std::fmt::Write;
use std::sync::LazyLock;

use fastrand::Rng;
use tokenweir::unstable::simulate::trace::Request;

/// The mock engine counts tokens at this rate.
const BYTES_PER_TOKEN: usize = 4;
/// A block begins with its hash in hexadecimal, so two that differ do so at once.
const LABEL: usize = 16;

/// Made-up words, of which each block takes a stretch.
static WORDS: LazyLock<String> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..1 << 20).map(|_| if rng.u8(..6) == 0 { ' ' } else { rng.lowercase() }).collect()
});

/// The prompt is one message, so a router that reads only the first or the last sees all of it.
pub fn body(request: &Request, block_size: u32, stream: bool) -> String {
    let options = if stream { r#""stream":true,"stream_options":{"include_usage":true},"# } else { "" };
    let limit = request.output_tokens;
    let text = text(request, block_size as usize * BYTES_PER_TOKEN);
    let messages = format_args!(r#"[{{"role":"user","content":"{text}"}}]"#);
    format!(r#"{{"model":"mock",{options}"max_tokens":{limit},"ignore_eos":true,"messages":{messages}}}"#)
}

fn text(request: &Request, block_bytes: usize) -> String {
    let length = request.prompt_tokens as usize * BYTES_PER_TOKEN;
    let mut text = String::with_capacity(length + block_bytes);
    // A trace may leave out a last block that is partial.
    let own = request.at.as_nanos() as u64;
    for hash in request.blocks.iter().copied().chain([own]).take(length.div_ceil(block_bytes)) {
        let start = hash as usize % (WORDS.len() - block_bytes);
        write!(text, "{:0LABEL$x}{}", hash, &WORDS[start..][..block_bytes - LABEL]).ok();
    }
    text.truncate(length);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_share_as_much_text_as_blocks_and_have_their_length() {
        let prompt = |blocks: &[u64]| {
            let at = Default::default();
            let blocks = blocks.into();
            let request =
                Request { at, session: 0, blocks, prompt_tokens: 1100, output_tokens: 1, streams: true };
            let body: serde_json::Value = serde_json::from_str(&body(&request, 512, true)).unwrap();
            body["messages"][0]["content"].as_str().unwrap().to_owned()
        };
        let (one, other) = (prompt(&[1, 2, 3]), prompt(&[1, u64::MAX]));
        assert_eq!([one.len(), other.len()], [4400; 2]);
        assert_eq!(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count(), 2048);
    }
}
