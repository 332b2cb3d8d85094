//! What a prompt's own content says about the thinking mode. A skeleton has lost that content, so it carries these.

use crate::core::config::Mode;
use crate::core::engine::LastTurn;
use crate::core::wire::json::Json;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct PromptSigns {
    /// The mode that the last `/think` or `/no_think` asks for.
    pub tag: Option<Mode>,
    /// What the conversation ends in, if an engine might continue that in place of starting a reply.
    pub last_turn: Option<LastTurn>,
}

pub(super) fn last_turn(body: Json) -> Option<LastTurn> {
    let last = body.at("messages").or_else(|| body.at("input"))?.items().last()?;
    let word = |name: &str| last.at(name).and_then(Json::str);
    let is_text = matches!(word("type").as_deref(), None | Some("message" | "reasoning"));
    if is_text && matches!(word("status").as_deref(), Some("in_progress" | "incomplete")) {
        return Some(LastTurn::Unfinished);
    }
    (word("role").as_deref() == Some("assistant")).then_some(LastTurn::Assistant)
}
