//! Keeps users' text in a CSV file from being anything but text to a spreadsheet.

use crate::core::wire::is_control_or_bidi;

/// With digits, these words or their first three letters make a number, a time or a date.
const NUMERIC_WORDS: &str =
    "e t am pm january february march april may june july august sept september october november december";

/// Puts an apostrophe before text that a spreadsheet would run as a formula, or turn into another value.
pub fn escape_cell(text: &str) -> String {
    let is_formula = |text: &str| {
        text.trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let text = text.replace(is_control_or_bidi, " ");
    // Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon, quoted or not.
    let parts = text.split(';').enumerate().map(|(at, part)| {
        let marked = at == 0
            && (text.starts_with(['\'', '#'])
                || text.starts_with(char::is_whitespace)
                || looks_like_value(&text));
        if marked || is_formula(part) { format!("'{part}") } else { part.to_owned() }
    });
    parts.collect::<Vec<_>>().join(";")
}

/// Returns whether a spreadsheet would take the text for a number, a date or a truth value.
fn looks_like_value(text: &str) -> bool {
    let fits = |word: &str| {
        let mut known = NUMERIC_WORDS.split(' ');
        known.any(|known| {
            word.eq_ignore_ascii_case(known)
                || known.get(..3).is_some_and(|short| word.eq_ignore_ascii_case(short))
        })
    };
    let mut words = text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    text.contains(char::is_numeric) && words.all(fits)
        || ["true", "false"].iter().any(|word| text.trim().eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::escape_cell;

    #[test]
    fn what_a_spreadsheet_would_run_or_convert_is_marked_and_nothing_else() {
        let converted = [
            "=1+1", " =1", "'a", "007", "51e3", "1/2", "SEPT2", "1-Mar", "3:30 PM", "$5", "(5)", "True",
            "#N/A",
        ];
        for text in converted {
            assert_eq!(escape_cell(text), format!("'{text}"));
        }
        for text in ["", "qwen3", "may", "a;b", "vllm@0.35.0", "2026-12-25T04:00:00.123Z", "模型7"] {
            assert_eq!(escape_cell(text), text);
        }
        assert_eq!(escape_cell("a;=1+1;b"), "a;'=1+1;b");
        assert_eq!(escape_cell("a\n\u{202e}b"), "a  b");
    }
}
