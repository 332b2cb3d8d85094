//! Interns the names that come from the log: each gets a small number, up to a limit.

use foldhash::HashMap;

#[derive(Default)]
pub struct NameTable {
    numbers: HashMap<Box<str>, usize>,
    names: Vec<String>,
}

impl NameTable {
    /// Returns the name's number, and gives it the next one if it is new. Returns `None` for a new name once there
    /// are `limit`.
    pub fn number(&mut self, name: &str, limit: usize) -> Option<usize> {
        if let Some(number) = self.find(name) {
            return Some(number);
        }
        let number = self.names.len();
        if number >= limit {
            return None;
        }
        let name = clipped(name);
        self.numbers.insert(name.into(), number);
        self.names.push(name.to_owned());
        Some(number)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.numbers.get(clipped(name)).copied()
    }

    pub fn name(&self, number: usize) -> &str {
        &self.names[number]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }
}

/// Cuts text to the length of the longest name or value that the gateway writes.
pub fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(512)]
}
