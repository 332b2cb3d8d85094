use super::*;

fn json(text: &str) -> Json<'_> {
    Json::parse(text.as_bytes()).unwrap()
}

#[test]
fn the_last_of_duplicate_keys_wins_however_it_is_spelt() {
    let body = Object::of(json(r#"{"t":1, "\u0074" : 2 }"#)).unwrap();
    assert_eq!(body.at("t").unwrap().raw(), "2");
    assert_eq!(body.duplicates().collect::<Vec<_>>(), ["t"]);
    assert_eq!(json(r#"{"t":1,"t":null}"#).at("t"), None);
}

#[test]
fn brackets_and_quotes_inside_strings_end_nothing() {
    let body = json(r#" {"a":["}\"]\\",{"b":"\\\"["}],"c":-1e3} "#);
    assert_eq!(body.at("a.0").unwrap().str().unwrap(), "}\"]\\");
    assert_eq!(body.at("a.1.b").unwrap().str().unwrap(), "\\\"[");
    assert_eq!(body.at("c").unwrap().f64(), Some(-1000.0));
}

#[test]
fn what_python_reads_and_a_tree_refuses_is_kept() {
    let deep = format!(r#"{{"\ud800":"\udc00","deep":{}{},"big":1e999}}"#, "[".repeat(255), "]".repeat(255));
    assert_eq!(json(&deep).members().count(), 3);
    assert_eq!(json(&deep).at("big").unwrap().raw(), "1e999");
}

#[test]
fn what_cannot_be_read_with_certainty_is_an_error() {
    for text in ["", "{\"a\":NaN}", "\u{feff}{}", "{} {}", "{\"a\":1,}"] {
        assert!(Json::parse(text.as_bytes()).is_err(), "{text}");
    }
}

#[test]
fn compact_text_keeps_the_spaces_in_strings() {
    assert_eq!(json("{ \"a b\" :\n[1, \" \\\" \"] }").compact(), r#"{"a b":[1," \" "]}"#);
}

#[test]
fn an_error_names_the_cause_and_the_place() {
    let error = |text: &[u8]| Json::parse(text).unwrap_err().to_string();
    assert_eq!(error(b"{\"a\":\n\"\\x\"}"), "invalid escape at line 2 column 3");
    assert_eq!(error(b"[1 2]"), "expected `,` or `]` at line 1 column 4");
    assert!(error(b"[\"\xFF\"]").starts_with("invalid unicode code point at line 1"));
    let deep = format!("{{\"a\":\n {}", "[".repeat(100_000));
    assert_eq!(error(deep.as_bytes()), "nested more than 256 levels deep at line 2 column 257");
}

#[test]
fn a_walk_goes_on_where_the_index_ends() {
    let text = format!(r#"{{"list":[{}"last"],"after":{{"a":"b"}}}}"#, "[\"]\"],".repeat(40_000));
    let document = Document::parse(text.as_bytes()).unwrap();
    assert_eq!(document.json().spans.len(), usize::from(u16::MAX));
    assert_eq!(document.json().at("list.40000").unwrap().raw(), r#""last""#);
    assert_eq!(document.json().at("after.a").unwrap().raw(), r#""b""#);
}
