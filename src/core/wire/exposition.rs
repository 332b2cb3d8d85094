//! Reads single samples from Prometheus's text format. The crates that we tried drop names with a
//! colon, and every engine's names have one.

/// One line of a scrape.
pub struct Sample<'a> {
    pub name: &'a str,
    labels: &'a str,
    pub value: f64,
}

/// What a line of a scrape holds.
pub enum ScrapeLine<'a> {
    Help {
        name: &'a str,
        text: &'a str,
    },
    Type {
        name: &'a str,
        metric_type: &'a str,
    },
    Sample(Sample<'a>),
    /// An empty line, or any other comment.
    Ignored,
    Invalid,
}

/// Returns the samples of the series called `name`.
pub fn samples<'a>(scrape: &'a str, name: &'a str) -> impl Iterator<Item = Sample<'a>> {
    // Testing the prefix first spares most lines the parsing.
    let candidates = scrape.lines().filter(move |line| line.starts_with(name));
    candidates.filter_map(Sample::parse).filter(move |sample| sample.name == name)
}

impl<'a> ScrapeLine<'a> {
    pub fn parse(line: &'a str) -> Self {
        let line = line.trim();
        let after = |keyword: &str| line.strip_prefix(keyword)?.split_once(' ');
        if let Some((name, text)) = after("# HELP ") {
            Self::Help { name, text }
        } else if let Some((name, metric_type)) = after("# TYPE ") {
            Self::Type { name, metric_type }
        } else if line.is_empty() || line.starts_with('#') {
            Self::Ignored
        } else {
            Sample::parse(line).map_or(Self::Invalid, Self::Sample)
        }
    }
}

impl<'a> Sample<'a> {
    /// Parses `name{labels} value`. The labels are optional, and a timestamp may follow.
    fn parse(line: &'a str) -> Option<Self> {
        let name_len = line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':')?;
        let (name, rest) = line.split_at(name_len);
        if name.is_empty() || name.starts_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let (labels, rest) = match rest.trim_start().strip_prefix('{') {
            Some(rest) => rest.rsplit_once('}')?,
            None => ("", rest.strip_prefix([' ', '\t'])?),
        };
        Some(Self { name, labels, value: rest.split_whitespace().next()?.parse().ok()? })
    }

    /// For labels whose values hold no quote, such as numbers.
    pub fn label(&self, name: &str) -> Option<&'a str> {
        let value = |pair: &'a str| pair.trim_start().strip_prefix(name)?.strip_prefix("=\"");
        self.labels.split("\",").find_map(value).map(|value| value.trim_end_matches('"'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_labels_match_whole() {
        let scrape =
            "# HELP a:b x\na:b_total 7\na:b{hash_size=\"1\",list=\"[1,2]\",size=\"16\"} 1.5e3\na:b 2 1700\n";
        let found: Vec<_> =
            samples(scrape, "a:b").map(|sample| (sample.label("size"), sample.value)).collect();
        assert_eq!(found, [(Some("16"), 1500.0), (None, 2.0)]);
    }

    #[test]
    fn a_sample_needs_a_name_and_a_number() {
        for line in ["a:b 1", " a:b\t+Inf 1700", "a:b {c=\"} 2\"}NaN"] {
            assert!(
                matches!(ScrapeLine::parse(line), ScrapeLine::Sample(Sample { name: "a:b", .. })),
                "{line}"
            );
        }
        for line in ["a:b", "a:b up", "a-1", "502 1", "{} 1", "a:b{c=\"d\" 1", "<html>"] {
            assert!(matches!(ScrapeLine::parse(line), ScrapeLine::Invalid), "{line}");
        }
    }
}
