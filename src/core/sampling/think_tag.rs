//! Finds the `/think` and `/no_think` with which a prompt's own text switches some models.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder};

use crate::core::config::Mode;
use crate::core::wire::json::{Json, Kind, Object};

/// Returns the mode of the last tag in the user's or the system's text.
pub(super) fn last(body: Json) -> Option<Mode> {
    if !may_hold_tag(body) {
        return None;
    }
    let body = Object::of(body)?;
    let is_from_user_or_system = |message: &Json| {
        matches!(message.at("role").and_then(Json::str).as_deref(), Some("user" | "system" | "developer"))
    };
    let [system, instructions, messages, input] =
        ["system", "instructions", "messages", "input"].map(|name| body.at(name));
    let turns = [messages, input].into_iter().flatten().flat_map(Json::items);
    let contents =
        [system, instructions, input.filter(|input| input.kind() == Kind::String)].into_iter().flatten();
    let contents =
        contents.chain(turns.filter(is_from_user_or_system).filter_map(|message| message.at("content")));
    let texts = contents
        .flat_map(|content| [content].into_iter().chain(content.items().filter_map(|part| part.at("text"))));
    texts.filter(|text| may_hold_tag(*text)).filter_map(|text| last_in(&text.bytes()?)).last()
}

/// Returns whether the text may hold a tag, without decoding it: the end of a tag stands there as it is, or
/// one of its characters is escaped.
fn may_hold_tag(json: Json) -> bool {
    static FINDERS: LazyLock<[Finder; 2]> = LazyLock::new(|| [Finder::new("think"), Finder::new("\\u00")]);
    let [word, escape] = &*FINDERS;
    let raw = json.raw().as_bytes();
    let escapes_tag_character =
        |at: usize| matches!(raw[at + "\\u00".len()..], [b'2' | b'5', b'f' | b'F', ..] | [b'6' | b'7', ..]);
    word.find_iter(raw).any(|at| matches!(raw[..at], [.., b'/' | b'_']))
        || escape.find_iter(raw).any(escapes_tag_character)
}

/// Returns the mode of the last tag in `text`. A tag stands alone, so `</think>` and `/thinking` are not tags.
fn last_in(text: &[u8]) -> Option<Mode> {
    memmem::rfind_iter(text, b"think").find_map(|at| {
        let before = &text[..at];
        let after = text.get(at + "think".len());
        let (before, mode) = match before.strip_suffix(b"/no_") {
            Some(before) => (before, Mode::NonThinking),
            None => (before.strip_suffix(b"/")?, Mode::Thinking),
        };
        let continues_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"</_".contains(byte);
        (!before.last().is_some_and(continues_word) && !after.is_some_and(continues_word)).then_some(mode)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_found_whichever_of_its_characters_is_escaped() {
        for (tag, mode) in [("/think", Mode::Thinking), ("/no_think", Mode::NonThinking)] {
            for (at, byte) in tag.bytes().enumerate() {
                for escape in [format!("\\u{byte:04x}"), format!("\\u{byte:04X}")] {
                    let body = format!(r#"{{"input":"Hi {}{escape}{}"}}"#, &tag[..at], &tag[at + 1..]);
                    assert_eq!(last(Json::parse(body.as_bytes()).unwrap()), Some(mode), "{body}");
                }
            }
        }
    }
}
