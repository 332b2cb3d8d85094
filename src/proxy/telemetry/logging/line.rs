//! One event as one line of bounded length, whatever text a client or an engine has put in it.

use std::fmt::{self, Write};

use jiff::Timestamp;
use serde_json::{Map, Value};
use tracing::Level;
use tracing::field::{Field, Visit};

use super::filter::is_own_target;
use crate::core::wire::is_control_or_bidi;

const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_FIELD_BYTES: usize = 512;
/// There is only one such error, and it may list many mistakes.
const MAX_EXIT_ERROR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// An event whose texts have been cleaned and cut to their bounds.
pub struct LogLine {
    time: Timestamp,
    level: Level,
    target: &'static str,
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl LogLine {
    pub fn new(time: Timestamp, level: Level, target: &'static str) -> Self {
        Self { time, level, target, message: String::new(), fields: Vec::new() }
    }

    pub fn set_message(&mut self, message: &str) {
        self.message = clean(message, MAX_MESSAGE_BYTES);
    }

    pub fn add_field(&mut self, name: &'static str, value: impl Into<Value>) {
        let value = match value.into() {
            Value::String(text) => clean(&text, MAX_FIELD_BYTES).into(),
            other => other,
        };
        self.fields.push((name, value));
    }

    /// Returns the line with its final line break.
    pub fn render(self, format: LogFormat) -> String {
        match format {
            LogFormat::Text => self.into_text() + "\n",
            LogFormat::Json => self.into_json() + "\n",
        }
    }

    fn into_text(self) -> String {
        let mut text = format!("{:.3} {:>5} ", self.time, self.level);
        if !is_own_target(self.target) {
            write!(text, "{}: ", self.target).ok();
        }
        text += &self.message;
        for (name, value) in &self.fields {
            match value {
                Value::String(word) if !needs_quotes(word) => write!(text, " {name}={word}").ok(),
                _ => write!(text, " {name}={value}").ok(),
            };
        }
        text
    }

    fn into_json(self) -> String {
        let mut object = Map::new();
        object.insert("time".into(), format!("{:.3}", self.time).into());
        object.insert("level".into(), self.level.as_str().into());
        object.insert("target".into(), self.target.into());
        object.insert("message".into(), self.message.into());
        for (name, value) in self.fields {
            object.entry(name).or_insert(value);
        }
        Value::Object(object).to_string()
    }
}

impl Visit for LogLine {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.set_message(value),
            name => self.add_field(name, value),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add_field(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add_field(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add_field(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add_field(field.name(), value);
    }
}

/// Returns the error that ends the process: as text the way every command prints one, and in JSON as an event.
pub fn render_exit_error(error: &str, format: LogFormat) -> String {
    let error = &error[..error.floor_char_boundary(MAX_EXIT_ERROR_BYTES)];
    let lines = Vec::from_iter(error.lines().map(|line| clean(line, MAX_EXIT_ERROR_BYTES)));
    let message = lines.join("\n");
    match format {
        LogFormat::Text => format!("error: {message}\n"),
        LogFormat::Json => {
            LogLine { message, ..LogLine::new(Timestamp::now(), Level::ERROR, module_path!()) }.render(format)
        }
    }
}

/// Cuts `text` to `max_bytes`, and puts a space for each character that could end the line or steer a terminal.
fn clean(text: &str, max_bytes: usize) -> String {
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    let is_separator = |c| matches!(c, '\u{2028}' | '\u{2029}');
    let is_direction_mark = |c| matches!(c, '\u{200e}' | '\u{200f}' | '\u{061c}');
    let mut cleaned = kept.replace(|c| is_control_or_bidi(c) || is_separator(c) || is_direction_mark(c), " ");
    if kept.len() < text.len() {
        cleaned += "...";
    }
    cleaned
}

/// Returns whether a field's value could be taken for more fields, or for none.
fn needs_quotes(value: &str) -> bool {
    value.is_empty() || value.contains(|c: char| c.is_whitespace() || matches!(c, '"' | '=' | '\\'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(target: &'static str, message: &str) -> LogLine {
        let mut line = LogLine::new(Timestamp::UNIX_EPOCH, Level::WARN, target);
        line.set_message(message);
        line
    }

    #[test]
    fn foreign_text_forges_no_line_and_no_field() {
        let event = || {
            let mut line = line("tokenweir::proxy", "a\nb\u{1b}c\u{202e}d\u{2028}e\u{200f}f");
            line.add_field("record_id", "01J");
            line.add_field("model", "x\" level=\rINFO");
            line.add_field("level", 7);
            line
        };
        assert_eq!(
            event().render(LogFormat::Text),
            "1970-01-01T00:00:00.000Z  WARN a b c d e f record_id=01J model=\"x\\\" level= INFO\" level=7\n"
        );
        assert_eq!(
            serde_json::from_str::<Value>(&event().render(LogFormat::Json)).unwrap(),
            serde_json::json!({
                "time": "1970-01-01T00:00:00.000Z", "level": "WARN", "target": "tokenweir::proxy",
                "message": "a b c d e f", "record_id": "01J", "model": "x\" level= INFO",
            })
        );
    }

    #[test]
    fn long_texts_are_cut_between_characters() {
        let long = "語".repeat(100_000);
        let mut line = line("h2", &long);
        line.add_field("model", long);
        let text = line.render(LogFormat::Text);
        assert!(text.len() < MAX_MESSAGE_BYTES + MAX_FIELD_BYTES + 64, "{}", text.len());
        assert!(text.contains("WARN h2: 語") && text.contains("語... model=語") && text.ends_with("語...\n"));
    }
}
