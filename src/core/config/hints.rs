//! Reads the line of an error for the likely mistake, and for whether the line may be shown.

use std::ops::Range;

/// The endings of keys, valid or mistaken, under which people paste a secret.
const SECRET_NAMES: [&str; 6] = ["secret", "secrets", "key", "keys", "token", "password"];
const SUBTABLES: [&str; 4] = [".thinking", ".non_thinking", ".shadow", ".expect"];

/// Returns the text before the whole lines that `span` touches, and those lines.
fn split_at_lines<'t>(text: &'t str, span: &Range<usize>) -> (&'t str, &'t str) {
    let start = text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
    let end = text[span.end..].find('\n').map_or(text.len(), |newline| span.end + newline);
    (&text[..start], &text[start..end])
}

/// Returns a hint at the likely cause of a syntax error or an unknown key.
pub fn likely_mistake(text: &str, span: &Range<usize>) -> Option<String> {
    let (_, lines) = split_at_lines(text, span);
    let code = lines.split('#').next()?.trim();
    if code.contains(['“', '”', '„', '‘', '’']) {
        return Some("this line has curly quotes, where TOML needs straight ones".into());
    }
    if lines.contains('\u{a0}') {
        return Some("this line has a no-break space, where TOML needs a plain one".into());
    }
    let (table, path) = code.strip_prefix('[')?.strip_suffix(']')?.trim().split_once('.')?;
    let name = SUBTABLES.iter().find_map(|subtable| path.strip_suffix(subtable)).unwrap_or(path);
    let is_bare_key = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let is_quoted = name.contains(['"', '\'']);
    if !matches!(table, "models" | "pools" | "keys") || is_bare_key || is_quoted {
        return None;
    }
    Some(format!("if {name} is one name, it needs quotes: [{table}.\"{name}\"{}]", &path[name.len()..]))
}

/// Returns whether a variable's name or a file's path looks like a secret. Real names have short words, or no
/// digits in their long ones.
pub fn may_be_secret(name: &str) -> bool {
    let is_random =
        |word: &str| (word.len() >= 12 && word.contains(|c: char| c.is_ascii_digit())) || word.len() >= 20;
    name.starts_with("sk-") || name.split(['_', '-', '.', '/']).any(is_random)
}

/// Returns whether the lines of `span` may hold a secret that was typed where its reference belongs. Such lines
/// must not reach a log by way of the error.
pub fn may_hold_secret(text: &str, span: &Range<usize>) -> bool {
    let (before, lines) = split_at_lines(text, span);
    let is_secret_name = |name: &str| {
        let name = name.trim_end_matches([' ', '\t', '"', '\'']).to_lowercase();
        SECRET_NAMES.iter().any(|end| name.ends_with(end))
    };
    let names_secret = lines.split_inclusive(['=', ':']).any(|part| {
        part.strip_suffix(['=', ':']).is_some_and(|name| is_secret_name(name) || name.starts_with("keys."))
    });
    let is_in_secret_list = before.rsplit_once('=').is_some_and(|(name, value)| {
        is_secret_name(name) && value.trim().starts_with('[') && !value.contains(']')
    });
    let is_in_pem = lines.contains("-----")
        || before.rsplit_once("-----BEGIN").is_some_and(|(_, rest)| !rest.contains("-----END"));
    let table_header = before.lines().rfind(|line| line.trim_start().starts_with('['));
    let is_under_keys = table_header.map(str::trim) == Some("[keys]");
    let has_url_password = lines
        .split(['"', '\'', ' '])
        .any(|word| word.split_once(':').is_some_and(|(_, rest)| rest.contains(['@', '?'])));
    names_secret
        || lines.contains("secret")
        || is_in_secret_list
        || is_in_pem
        || is_under_keys
        || has_url_password
}
