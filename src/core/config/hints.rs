//! What the line of a fault says about it: the likely slip, and whether it may be shown.

use std::ops::Range;

/// How the names of keys end, ours or mistaken ones, under which people paste a secret.
const SECRET_NAMES: [&str; 6] = ["secret", "secrets", "key", "keys", "token", "password"];
const SUBTABLES: [&str; 4] = [".thinking", ".non_thinking", ".shadow", ".expect"];

/// The whole lines that `span` touches.
fn lines<'t>(text: &'t str, span: &Range<usize>) -> (&'t str, &'t str) {
    let start = text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
    let end = text[span.end..].find('\n').map_or(text.len(), |newline| span.end + newline);
    (&text[..start], &text[start..end])
}

/// For a fault of syntax or an unknown key.
pub fn slip(text: &str, span: &Range<usize>) -> Option<String> {
    let line = lines(text, span).1.split('#').next()?.trim();
    if line.contains(['“', '”', '„', '‘', '’']) {
        return Some("this line has curly quotes, where TOML needs straight ones".into());
    }
    if lines(text, span).1.contains('\u{a0}') {
        return Some("this line has a no-break space, where TOML needs a plain one".into());
    }
    let (table, path) = line.strip_prefix('[')?.strip_suffix(']')?.trim().split_once('.')?;
    let name = SUBTABLES.iter().find_map(|subtable| path.strip_suffix(subtable)).unwrap_or(path);
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    (matches!(table, "models" | "pools" | "keys") && !is_bare && !name.contains(['"', '\''])).then(|| {
        format!("if {name} is one name, it needs quotes: [{table}.\"{name}\"{}]", &path[name.len()..])
    })
}

/// For what stands where a variable's or a file's name belongs. Those have short words, or no digits in long ones.
pub fn may_be_secret(name: &str) -> bool {
    let is_random =
        |word: &str| word.len() >= 12 && word.contains(|c: char| c.is_ascii_digit()) || word.len() >= 20;
    name.starts_with("sk-") || name.split(['_', '-', '.', '/']).any(is_random)
}

/// A secret typed where its reference belongs must not reach a log by way of the error.
pub fn may_hold_secret(text: &str, span: &Range<usize>) -> bool {
    let (before, shown) = lines(text, span);
    let is_secret_name = |name: &str| {
        let name = name.trim_end_matches([' ', '\t', '"', '\'']).to_lowercase();
        SECRET_NAMES.iter().any(|end| name.ends_with(end))
    };
    let names_secret = shown.split_inclusive(['=', ':']).any(|part| {
        part.strip_suffix(['=', ':']).is_some_and(|name| is_secret_name(name) || name.starts_with("keys."))
    });
    let within_value = before.rsplit_once('=').is_some_and(|(name, value)| {
        is_secret_name(name) && value.trim().starts_with('[') && !value.contains(']')
    });
    let within_pem = shown.contains("-----")
        || before.rsplit_once("-----BEGIN").is_some_and(|(_, rest)| !rest.contains("-----END"));
    let under_keys =
        before.lines().rfind(|line| line.trim_start().starts_with('[')).map(str::trim) == Some("[keys]");
    let has_password = shown
        .split(['"', '\'', ' '])
        .any(|word| word.split_once(':').is_some_and(|(_, rest)| rest.contains(['@', '?'])));
    names_secret || shown.contains("secret") || within_value || within_pem || under_keys || has_password
}
