//! Small numbers for names that come from the log, of which only so many are kept.

use foldhash::HashMap;

#[derive(Default)]
pub struct Names {
    numbers: HashMap<Box<str>, usize>,
    names: Vec<String>,
}

impl Names {
    /// `None` for a new name once there are `limit`.
    pub fn number(&mut self, name: &str, limit: usize) -> Option<usize> {
        let name = clipped(name);
        self.find(name).or_else(|| {
            let number = self.names.len();
            (number < limit).then(|| {
                self.numbers.insert(name.into(), number);
                self.names.push(name.to_owned());
                number
            })
        })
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

/// The gateway writes no longer name or value than this.
pub fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(512)]
}
