use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;

use crate::rig::{CHAT, Rig, chat, parse, text, wait_until};

/// Streams the canary in two events, or quotes it in an error.
fn indiscreet_engine() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().flatten().take(10_000).for_each(|socket| drop(answer(socket))));
    url
}

fn answer(mut socket: TcpStream) -> std::io::Result<()> {
    let mut reader = BufReader::new(&socket);
    let head: Vec<_> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let request = std::io::read_to_string(reader.take(length.unwrap_or(0)))?;
    let event =
        |text| format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": text}}]}));
    let (status, kind, body) = match head.first().and_then(|line| line.split(' ').nth(1)) {
        Some("/v1/models") => (200, "application/json", json!({"data": [{"id": "mock"}]}).to_string()),
        Some("/health") => (200, "text/plain", String::new()),
        Some(CHAT) if request.contains("\"stream\":true") => {
            (200, "text/event-stream", event("zebra") + &event("finch") + "data: [DONE]\n\n")
        }
        Some(CHAT) => (400, "application/json", json!({"error": {"message": "no zebrafinch"}}).to_string()),
        _ => (404, "text/plain", String::new()),
    };
    let length = body.len();
    write!(
        socket,
        "HTTP/1.1 {status} \r\ncontent-type: {kind}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}"
    )
}

#[test]
fn a_canary_in_prompt_reply_user_key_and_error_reaches_no_sink() {
    let rig = Rig::before(&indiscreet_engine(), "stdout = true");
    let gateway = rig.serve();
    let mut body = json!({"messages": [{"role": "user", "content": "zebrafinch"}], "user": "zebrafinch",
        "stop": ["zebrafinch"], "metadata": {"user_id": "zebrafinch"}});
    assert!(gateway.chat(body.clone()).unwrap().body.contains("no zebrafinch"));
    body["stream"] = true.into();
    assert!(gateway.chat(body.clone()).unwrap().body.contains("\"finch\""));
    body["temperature"] = "zebrafinch".into();
    gateway.chat(body).unwrap();
    let admin = ["/metrics", "/api/state", "/api/findings"].map(|path| gateway.admin(path)).concat();
    gateway.stop();
    assert_eq!(rig.intact()["requests"], 3);
    for sink in [rig.text(), text(&rig.path("stdout")), rig.audit("export").out, admin] {
        assert!(sink.contains("mock") && !sink.contains("zebra") && !sink.contains("finch"), "{sink}");
    }
}

#[test]
fn captured_content_is_bounded_and_erasing_it_leaves_the_chain_whole() {
    let rig = Rig::before(
        &indiscreet_engine(),
        "content = { dir = 'said', max_body = '1KiB', max_total = '4KiB' }",
    );
    let gateway = rig.serve();
    let body = json!({"stream": true, "user": "zebrafinch".repeat(500)});
    let id = gateway.chat(body.clone()).unwrap().id;
    wait_until(|| rig.audit(&format!("show {id}")).out.contains(".json"));
    gateway.chat(body).unwrap();
    wait_until(|| gateway.admin("/api/findings").contains("max_total"));
    gateway.stop();
    let [note] = &rig.lines("content")[..] else { panic!("one exchange fits") };
    let kept = parse(&text(&rig.path("said").join(note["file"].as_str().unwrap()))).remove(0);
    assert!(kept["request"].as_str().unwrap().len() == 1024 && kept["request_cut"] == true);
    assert!(kept["reply"].as_str().unwrap().contains("finch") && !rig.text().contains("finch"));
    assert_eq!(rig.intact()["content_files"], 1);
    fs::write(rig.path("said").join(note["file"].as_str().unwrap()), "{}").unwrap();
    let output = rig.audit("verify --config t.toml");
    assert!(output.code == 1 && output.out.contains("the chain is whole, but"), "{}", output.out);
    fs::remove_dir_all(rig.path("said")).unwrap();
    assert_eq!(rig.intact()["content_files"], 0);
    assert_eq!(rig.audit("verify --content mistyped").code, 2);
}

/// It takes a minute, which is how long the gateway waits for more of a body.
#[test]
fn a_hundred_mixed_requests_leave_a_hundred_records() {
    let rig = Rig::with_pace("", "10");
    let gateway = rig.serve();
    let open = |body: &str, length: usize| {
        let mut socket = TcpStream::connect(gateway.url.trim_start_matches("http://")).unwrap();
        let head = format!(
            "host: x\r\nexpect: 100-continue\r\ncontent-type: application/json\r\ncontent-length: {length}"
        );
        write!(socket, "POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        // The gateway asks for the body only once it has taken the request on.
        socket.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
        socket.write_all(body.as_bytes()).unwrap();
        socket
    };
    let long = chat(json!({"stream": true, "max_tokens": 2000, "ignore_eos": true}));
    let stalled: Vec<_> = (0..10).map(|_| open("{", 100)).collect();
    for round in 0..18 {
        assert_eq!(gateway.chat(json!({"stream": round % 2 == 0})).unwrap().status, 200);
        assert_eq!(gateway.chat(json!({"temperature": -1})).unwrap().status, 400);
        open(&long, long.len()).read_exact(&mut [0]).unwrap();
        drop(open(&long, long.len()));
        drop(open("{", 100));
    }
    for socket in stalled {
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        assert!(BufReader::new(socket).lines().next().unwrap().unwrap().starts_with("HTTP/1.1 408"));
    }
    gateway.stop();
    let records = rig.lines("request");
    let count = |outcome: &str| records.iter().filter(|record| record["outcome"] == outcome).count();
    assert_eq!(["ok", "refused", "client_closed", "timeout"].map(count), [18, 18, 54, 10]);
    assert_eq!(records.iter().map(|record| record["id"].as_str()).collect::<BTreeSet<_>>().len(), 100);
    assert_eq!(rig.intact()["requests"], 100);
}
