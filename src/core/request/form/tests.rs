use proptest::prelude::*;
use serde_json::json;

use super::*;

const KIND: &str = "multipart/form-data; boundary=x";
const MODEL: &str = "--x\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nm\r\n";
const END: &str = "--x--\r\n";

fn read(kinds: &[&str], body: impl Into<Bytes>) -> Result<Form, Failure> {
    let headers = kinds.iter().map(|kind| (header::CONTENT_TYPE, kind.parse().unwrap())).collect();
    Form::read(&headers, body.into())
}

fn fields(form: &Form) -> Value {
    serde_json::from_slice(&form.fields_as_json()).unwrap()
}

fn part(parameters: &str, value: &str) -> String {
    format!("--x\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{value}\r\n")
}

#[test]
fn the_forms_that_clients_write_are_read() {
    for (kind, file) in [
        (KIND, part(r#"name="file"; filename="a.wav""#, "RIFF --x\r\n\r\n")),
        (
            "Multipart/Form-Data;charset=UTF-8;Boundary=\"x\"",
            part("name=file; filename=a.wav; filename*=utf-8''a.wav", ""),
        ),
        (KIND, part(r#"filename="a; name=model"; name="file""#, "other")),
        (KIND, part(r#"name="file"; filename="é \"b\".wav""#, "RIFF")),
        (
            KIND,
            part(
                "name=\"file\"; filename=\"a\"\r\nContent-Transfer-Encoding: binary\r\ncontent-type: a/b",
                "RIFF",
            ),
        ),
        (KIND, format!("a preamble\r\n{}", part(r#"name="file"; filename="""#, ""))),
    ] {
        let form = read(&[kind], format!("{file}{MODEL}{}--x--", part("name=stream", "True"))).unwrap();
        assert_eq!(fields(&form), json!({"file": "", "model": "m", "stream": true}), "{file}");
    }
}

#[test]
fn a_form_that_parsers_could_read_differently_is_refused_with_the_cause() {
    let hidden = "Content-Disposition: form-data; name=\"model\"\r\n\r\nother\r\n";
    for (second, says) in [
        (part("name=model", "m"), "more than once"),
        (part("NAME=\"model\"", "other"), "more than once"),
        (part("name=a; name=model", "other"), "one plain name"),
        (part("name=a; name*=utf-8''model", "other"), "one plain name"),
        (part("name*0=mo; name*1=del", "other"), "one plain name"),
        (part("name =model", "other"), "one plain name"),
        (part(r#"name="mo\del""#, "other"), "one plain name"),
        (part(r#"name=a; filename="\"; name=model; b=\"""#, "other"), "one plain name"),
        (part("name=model\r\nContent-Disposition: form-data; name=a", "other"), "each header of a part once"),
        (part("name=a\n\nContent-Disposition: form-data; name=model", "other"), "each header of a part once"),
        (part("name=a;\r\n name=model", "other"), "whole parts"),
        (part("name=a\r\nContent-Transfer-Encoding: base64", "bQ=="), "Content-Transfer-Encoding"),
        (part("name=a", &format!("\n--x\r\n{hidden}")), "choose another"),
        (format!("--x\r\nContent-Disposition: form-data; name=a\r\n\r\n--x\r\n{hidden}"), "choose another"),
        (format!("--x--\r\n\r\n--x\r\n{hidden}"), "choose another"),
        (part(&format!("name=a; b={}", "c".repeat(MAX_PART_HEAD)), ""), "within 8 KiB"),
        (part("name=a", "").repeat(MAX_PARTS), "at most 1000 parts"),
    ] {
        let message = read(&[KIND], format!("{MODEL}{second}{END}")).err().unwrap().message;
        assert!(message.contains(says), "{second:.80}: {message}");
    }
    for (body, says) in [
        (format!("{}{END}", part("name=model; filename=a", "m")), "as a file"),
        (format!("{}{END}", part("name=model", &"m".repeat(MAX_TEXT + 1))), "at most 1024 bytes"),
        (format!("a{MODEL}{END}"), "choose another"),
        (MODEL.into(), "close the form"),
        ("{}".into(), "not in the body"),
    ] {
        let message = read(&[KIND], body.clone()).err().unwrap().message;
        assert!(message.contains(says), "{body:.80}: {message}");
    }
    for kinds in [
        &["multipart/form-data"][..],
        &["multipart/form-data; boundary=x; boundary=y"],
        &["multipart/form-data; boundary=x; boundary*=utf-8''y"],
        &["multipart/form-data; boundary=x; charset=utf-7"],
        &["application/json", KIND],
    ] {
        let message = read(kinds, format!("{MODEL}{END}")).err().unwrap().message;
        assert!(message.contains("one boundary"), "{kinds:?}: {message}");
    }
}

#[test]
fn a_model_is_replaced_or_added_and_no_other_byte_changes() {
    let other = part("name=language", "en");
    let named = read(&[KIND], format!("{MODEL}{other}{END}")).unwrap();
    assert_eq!(
        named.with_model("org/n").joined(),
        format!("{}{other}{END}", MODEL.replace("\nm\r", "\norg/n\r"))
    );
    let unnamed = read(&[KIND], format!("{other}{END}")).unwrap();
    assert_eq!(unnamed.with_model("m").joined(), format!("{other}{MODEL}{END}"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_spoilt_form_is_refused_or_takes_another_model_and_keeps_its_other_fields(
        at in any::<prop::sample::Index>(), lost in 0..4_usize, added in "(\r\n|\n|--x|--|\"|\\\\|;| |=){0,3}",
    ) {
        let mut body = format!("{}{MODEL}{END}", part("name=\"file\"; filename=\"a\"", "RIFF"));
        let at = at.index(body.len());
        body.replace_range(at..(at + lost).min(body.len()), &added);
        if let Ok(form) = read(&[KIND], body) {
            let mut expected = fields(&form);
            expected["model"] = "n".into();
            prop_assert_eq!(fields(&read(&[KIND], form.with_model("n").joined()).unwrap()), expected);
        }
    }
}
