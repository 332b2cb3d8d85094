//! Reads single samples from Prometheus's text format. The crates that we tried drop names with a
//! colon, and every engine's names have one.

/// One line of a scrape.
pub struct Sample<'a> {
    labels: &'a str,
    pub value: f64,
}

pub fn samples<'a>(scrape: &'a str, name: &'a str) -> impl Iterator<Item = Sample<'a>> {
    scrape.lines().filter_map(move |line| {
        let rest = line.strip_prefix(name)?;
        let (labels, rest) = match rest.strip_prefix('{') {
            Some(rest) => rest.rsplit_once('}')?,
            None => ("", rest.strip_prefix(' ')?),
        };
        Some(Sample { labels, value: rest.split_whitespace().next()?.parse().ok()? })
    })
}

impl<'a> Sample<'a> {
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
}
