//! Wraps text to the width of a terminal.

const WIDTH: usize = 100;

/// Breaks `text` at spaces. Its first line starts with `first`, and the others with `rest`.
pub fn wrap(first: &str, rest: &str, text: &str) -> String {
    let mut words = text.split(' ');
    let mut lines = vec![format!("{first}{}", words.next().unwrap_or_default())];
    for word in words {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < WIDTH => line.extend([" ", word]),
            _ => lines.push(format!("{rest}{word}")),
        }
    }
    lines.join("\n")
}
