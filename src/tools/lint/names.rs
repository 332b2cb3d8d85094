//! Spots the engines' and the gateway's names in any text.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::catalogue::{ENGINES, GATEWAY_FAMILY};

/// Ray exports vLLM's metrics under this prefix. The colon after it has become an underscore, except in older releases.
const RAY_VLLM: &str = "ray_vllm";

static NAME: LazyLock<Regex> = LazyLock::new(|| {
    let families = ENGINES.map(|engine| engine.0).join("|");
    pattern(&format!(
        r"(?-u:\b)(?:{families}|{RAY_VLLM}|{GATEWAY_FAMILY})(?:[:_][A-Za-z][A-Za-z0-9_]*(?::[A-Za-z0-9_]+)*|:[(.$*]|\[[:_]+\])"
    ))
});

pub fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the patterns in this module are valid")
}

/// Returns the range of each name, and whether it is only a prefix that a wildcard or a variable completes.
pub fn find(text: &str) -> impl Iterator<Item = (Range<usize>, bool)> {
    // `$vllm_pod` is a variable, and `llm:vllm:x` is somebody's recording rule.
    let whole = |found: &regex::Match| !text[..found.start()].ends_with(['$', ':']);
    NAME.find_iter(text).filter(whole).map(|found| {
        let rest = &text[found.end()..];
        let is_partial = !found.as_str().ends_with(|c: char| c.is_ascii_alphanumeric())
            || [".*", ".+", "(_", "${", "{{", "?"].iter().any(|more| rest.starts_with(more))
            || rest.starts_with('*') && !rest.starts_with("**");
        (found.range(), is_partial)
    })
}

/// Returns whether a name after `before` is an image's or a host's, as in `lmsysorg/sglang:dev_cu12`.
pub fn is_image(before: &str) -> bool {
    if ["://", " -t ", " --tag "].iter().any(|lead| before.ends_with(lead)) {
        return true;
    }
    let owner = before.strip_suffix('/').and_then(|path| path.rsplit([' ', '\n', '/', '"', '=']).next());
    owner.is_some_and(|owner| {
        !owner.is_empty() && !owner.contains([':', '_', ')', '`']) && !owner.ends_with("googleapis.com")
    })
}

/// Returns a name's family: the part before the first colon or underscore.
pub fn family(name: &str) -> &str {
    name.split([':', '_']).next().unwrap_or(name)
}

/// Returns whether the name is in the family of an engine or of the gateway.
pub fn is_catalogued(name: &str) -> bool {
    family(name) == GATEWAY_FAMILY || ENGINES.iter().any(|engine| engine.0 == family(name))
}

/// Returns whether the separator after the name's family is a colon.
pub fn has_colon(name: &str) -> bool {
    name[family(name).len()..].starts_with(':')
}

/// Returns vLLM's own name for a metric that Ray exports, or `None` for any other name.
pub fn without_ray_prefix(name: &str) -> Option<String> {
    Some(format!("vllm:{}", name.strip_prefix(RAY_VLLM)?.strip_prefix([':', '_'])?))
}

/// Returns a name as the catalogue would spell it, but for its separator.
pub fn as_catalogued(name: &str) -> String {
    without_ray_prefix(name).unwrap_or_else(|| name.to_owned())
}

/// Returns `name` as Ray exports it if `model` is such a name, and otherwise as it is.
pub fn with_prefix_of(model: &str, name: &str) -> String {
    match (without_ray_prefix(model), name.strip_prefix("vllm:")) {
        (Some(_), Some(rest)) => format!("{}{rest}", &model[..=RAY_VLLM.len()]),
        _ => name.to_owned(),
    }
}

/// Returns `a:b` for `a_b`, and the reverse.
pub fn swap_separator(name: &str) -> String {
    let family = family(name);
    let separator = if has_colon(name) { '_' } else { ':' };
    format!("{family}{separator}{}", name.get(family.len() + 1..).unwrap_or_default())
}
