//! `lint` reads any file: its encodings, YAML and JSON scalars, Markdown, queries and scrapes.

use tokenweir::unstable::lint::{FileFormat, FileText, ScannedDocument, ScrapedNames, TextEdit};

pub fn check(input: &[u8]) -> bool {
    let Ok(file) = FileText::decode(input) else { return false };
    let text = &*file.text;
    if let Ok(scrape) = ScrapedNames::parse(text) {
        assert!(scrape.series.iter().all(|name| text.contains(name)));
    }
    let mut mentions = 0;
    for format in [FileFormat::Json, FileFormat::Yaml, FileFormat::Markdown, FileFormat::Promql] {
        let mut edits = Vec::new();
        for mention in ScannedDocument::read(text, format).groups.into_iter().flat_map(|group| group.mentions)
        {
            let place = text.get(mention.span.clone()).expect("a name lies in the file");
            let is_escaped = place.contains(['\\', '\'']);
            assert!(
                place == mention.name || place.replace('\r', "\n") == mention.name || is_escaped,
                "a fix of {:?} would replace {place:?}",
                mention.name
            );
            mentions += 1;
            if !place.contains(char::REPLACEMENT_CHARACTER) {
                edits.push(TextEdit { span: mention.span, text: place.to_owned() });
            }
        }
        let rewritten = file.edited(&edits).expect("the edits hold only text that was decoded");
        assert_eq!(rewritten, input, "a fix would leave the other bytes alone");
    }
    mentions > 0
}
