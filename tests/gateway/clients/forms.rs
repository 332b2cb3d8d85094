//! Uploads of audio, whose model is a field of a form.

use super::*;

const TRANSCRIBE: &str = "/v1/audio/transcriptions";
const FORM: (&str, &str) = ("content-type", "multipart/form-data; boundary=x");

/// These fields, after a file that is not text.
fn form(fields: &[(&str, &str)]) -> Vec<u8> {
    let file =
        b"--x\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\nRIFF\xff\xfe\0\r\n";
    let field = |(name, value): &(&str, &str)| {
        format!("--x\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    [file, fields.iter().map(field).collect::<String>().as_bytes(), b"--x--\r\n"].concat()
}

/// A model for text and one for speech, each in a pool of its own. The key `a` may use only the second.
struct Rig {
    gateway: Gateway,
    text: Scripted,
    speech: Scripted,
}

impl Rig {
    /// `rules` go on from the table of the model `listener`.
    fn new(top: &str, rules: &str) -> Self {
        let (text, speech) = (serving(&["mock"]), serving(&["listener", "whisper"]));
        Self { gateway: Gateway::with(&config(&text, &speech, top, rules)), text, speech }
    }

    fn upload(&self, path: &str, key: (&str, &str), fields: &[(&str, &str)]) -> Exchange {
        post_bytes(&self.gateway, path, &[FORM, key], &form(fields))
    }
}

fn config(text: &Scripted, speech: &Scripted, top: &str, rules: &str) -> String {
    let pools = pool("text", text) + &pool("speech", speech);
    format!(
        "{top}\n{pools}[models.mock]\npool = 'text'\n[models.listener]\npool = 'speech'\n{rules}\n{}",
        keys(&["listener"])
    )
}

#[test]
fn a_form_goes_to_the_model_that_it_names_under_the_engines_name_for_it() {
    let passed = format!("pass_paths = ['{TRANSCRIBE}', '/v1/images/edits']");
    for (top, path, surface) in [
        ("", TRANSCRIBE, "audio"),
        ("", "/v1/audio/translations", "audio"),
        (&passed, TRANSCRIBE, "other"),
        (&passed, "/v1/images/edits", "other"),
    ] {
        let rig = Rig::new(top, "");
        let fields = |model| [("model", model), ("language", "en")];
        for key in [KEY_A, KEY_B, KEY_B, KEY_B] {
            let record = rig.upload(path, key, &fields("listener")).record;
            assert_eq!(
                [&record["surface"], &record["model"], &record["pool"], &record["outcome"]],
                [surface, "listener", "speech", "ok"]
            );
            assert_eq!(rig.speech.received().pop().unwrap().body, form(&fields("listener")));
        }
        assert!(rig.upload(path, KEY_A, &fields("mock")).refusal().starts_with("403 model_forbidden"));

        reload(&rig.gateway, &config(&rig.text, &rig.speech, top, "served_as = 'whisper'"));
        let record = rig.upload(path, KEY_A, &fields("listener")).record;
        assert_eq!((&record["served_model"], &record["edits"]), (&json!("whisper"), &json!(["model"])));
        assert_eq!(rig.speech.received().pop().unwrap().body, form(&fields("whisper")));
        assert_eq!(rig.text.received().len(), 0);
    }
}

#[test]
fn a_form_without_a_model_is_given_the_only_one() {
    let engine = serving(&["whisper"]);
    let gateway = Gateway::before(&[&engine.url], "[models.listener]\nserved_as = 'whisper'");
    assert_eq!(post_bytes(&gateway, TRANSCRIBE, &[FORM], &form(&[])).status, 200);
    assert_eq!(engine.received()[0].body, form(&[("model", "whisper")]));
}

#[test]
fn no_form_gets_round_a_key() {
    for top in [String::new(), format!("pass_paths = ['{TRANSCRIBE}']")] {
        let rig = Rig::new(&top, "");
        let listener = ("model", "listener");
        for (fields, says) in [
            (&[listener, ("model", "whisper")][..], "400 invalid_value: model is given more than once"),
            (
                &[listener, ("a\"; name=\"model", "whisper")],
                "400 malformed_body: the form is not valid or not clear",
            ),
            (&[listener, ("lora_path", "other")], "403 model_forbidden: lora_path chooses weights"),
            (&[listener, ("routed_dp_rank", "1")], "400 against_rule: routed_dp_rank"),
            (&[("model", "whisper")], "404 unknown_model"),
            (&[], "400 invalid_value: name a model: listener"),
        ] {
            let told = rig.upload(TRANSCRIBE, KEY_A, fields).refusal();
            assert!(told.starts_with(says), "{top}: {told}");
        }
        assert_eq!(rig.text.received().len() + rig.speech.received().len(), 0);
        assert_eq!(rig.upload(TRANSCRIBE, KEY_B, &[listener, ("lora_path", "other")]).status, 200);
    }
}

#[test]
fn audio_takes_only_a_form_and_pass_paths_still_take_what_they_took() {
    let rig = Rig::new("", "");
    let told = post_bytes(&rig.gateway, TRANSCRIBE, &[KEY_B], br#"{"model":"listener"}"#).refusal();
    assert!(told.starts_with("400 malformed_body: this path takes a form"), "{told}");
    assert_eq!(rig.upload(TRANSCRIBE, KEY_B, &[("model", "whisper-1")]).status, 404);

    reload(&rig.gateway, &config(&rig.text, &rig.speech, &format!("pass_paths = ['{TRANSCRIBE}']"), ""));
    let record = rig.upload(TRANSCRIBE, KEY_B, &[("model", "whisper-1")]).record;
    assert_eq!((&record["status"], &record["governed"]), (&json!(200), &json!(false)));
}

#[test]
fn a_rule_that_audio_leaves_out_is_told_to_the_client_and_the_record() {
    let rules = "force = { temperature = 0.2, stop = ['a'] }\ndefault = { top_p = 0.9 }";
    for top in [String::new(), format!("pass_paths = ['{TRANSCRIBE}']")] {
        let rig = Rig::new(&top, rules);
        let fields = [("model", "listener"), ("temperature", "1")];
        let Exchange { head, record, .. } = rig.upload(TRANSCRIBE, KEY_A, &fields);
        assert!(head.contains("x-tokenweir-warnings: left_out;field=\"temperature\""), "{head}");
        let warned: Vec<_> =
            record["warnings"].as_array().unwrap().iter().map(|warning| &warning["field"]).collect();
        assert_eq!(warned, ["temperature", "top_p"]);
        assert_eq!(record["params"]["temperature"].get("effective"), None);
        assert_eq!(rig.speech.received()[0].body, form(&fields));
        assert!(!rig.upload(TRANSCRIBE, KEY_B, &[("model", "mock")]).head.contains("x-tokenweir-warnings"));
    }
}

#[test]
fn an_exact_key_may_send_audio_but_no_value_that_cannot_be_vouched_for() {
    let engine = serving(&["mock"]);
    let gateway = Gateway::before(&[&engine.url], "[keys.a]\nsecrets = ['env:KEY_A']\nexact = true");
    let upload = |fields: &[_]| post_bytes(&gateway, TRANSCRIBE, &[FORM, KEY_A], &form(fields));
    assert_eq!(upload(&[("language", "en")]).status, 200);
    assert!(upload(&[("top_p", "0.5")]).refusal().starts_with("400 not_exact: this key is exact"));
}

#[test]
fn a_transcript_passes_as_a_stream_or_as_plain_text() {
    const EVENTS: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\ndata: [DONE]\n\n";
    let engine = Scripted::vllm(|request, socket| {
        if String::from_utf8_lossy(&request.body).contains("stream") {
            begin_stream(socket);
            [EVENTS, ""].into_iter().for_each(|piece| chunk(socket, piece));
        } else {
            write!(socket, "HTTP/1.1 200 \r\nconnection: close\r\ncontent-type: text/plain\r\n\r\nhello")
                .ok();
        }
    });
    let gateway = Gateway::before(&[&engine.url], "");
    for (field, streams) in [(("stream", "true"), true), (("response_format", "text"), false)] {
        let record = post_bytes(&gateway, TRANSCRIBE, &[FORM], &form(&[field])).record;
        assert_eq!((&record["outcome"], record["stream"] == true), (&json!("ok"), streams), "{record}");
    }
}
