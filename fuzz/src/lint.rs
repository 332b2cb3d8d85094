//! `lint` reads any file: its encodings, YAML and JSON scalars, Markdown, queries and scrapes.

use tokenweir::unstable::lint::{Document, Encoding, Format, Scrape};

pub fn check(input: &[u8]) -> bool {
    let Ok((encoding, text)) = Encoding::decode(input) else { return false };
    assert_eq!(encoding.encode(&text), input, "a fix would leave the other bytes alone");
    if let Ok(scrape) = Scrape::parse(&text) {
        assert!(scrape.series.iter().all(|name| text.contains(name)));
    }
    let mut mentions = 0;
    for format in [Format::Json, Format::Yaml, Format::Markdown, Format::Promql] {
        for mention in Document::read(&text, format).groups.into_iter().flat_map(|group| group.mentions) {
            let place = text.get(mention.span).expect("a name lies in the file");
            let is_escaped = place.contains(['\\', '\'']);
            assert!(
                place == mention.name || is_escaped,
                "a fix of {:?} would replace {place:?}",
                mention.name
            );
            mentions += 1;
        }
    }
    mentions > 0
}
