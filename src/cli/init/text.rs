//! Escapes text that an engine reported, for use in a TOML string, in a comment and on a terminal.

use crate::cli::wrap::wrap;

/// Returns a TOML string on one line, which can also be a key. The toml crate's strings may span lines.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", escape_invisible(&text.replace('\\', "\\\\").replace('"', "\\\"")))
}

pub fn list<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    format!("[{}]", texts.map(quoted).collect::<Vec<_>>().join(", "))
}

pub fn comment(text: &str) -> String {
    wrap("# ", "# ", &escape_invisible(text))
}

/// Replaces line ends, control characters, bidi marks and other invisible characters with TOML's escapes.
pub fn escape_invisible(text: &str) -> String {
    let escape = |c: char| match u32::from(c) {
        _ if c.is_ascii_graphic() || c.escape_debug().len() == 1 => c.to_string(),
        code @ ..=0xFFFF => format!("\\u{code:04X}"),
        code => format!("\\U{code:08X}"),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_a_key_a_value_or_a_comment_and_nothing_more(chars: Vec<char>) {
            let text = String::from_iter(chars);
            let written = format!("{}\n{1} = {1}", comment(&text), quoted(&text));
            let is_control_or_bidi = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
            prop_assert!(!written.contains(is_control_or_bidi));
            let read: toml::Table = toml::from_str(&written).unwrap();
            prop_assert_eq!(read, toml::Table::from_iter([(text.clone(), text.into())]));
        }
    }
}
