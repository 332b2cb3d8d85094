//! Past a limit, a refusal that says which; within it again, service.

use super::*;

#[test]
fn bodies_that_are_held_keep_others_out_until_they_go() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[limits]\nbody = '64 KiB'\nbodies = '100 KiB'", &engine.url), &[]);
    let (body, promise) = (padded(60_000), head("content-length: 60000\r\n"));
    let mut claimants = [(); 4].map(|()| connect(&gateway.url));
    claimants.iter_mut().for_each(|socket| socket.write_all(promise.as_bytes()).unwrap());
    // A length that is only claimed holds nothing.
    assert_eq!(gateway.send("POST", CHAT, &[], &body).status, 200);

    claimants[0].write_all(&body.as_bytes()[..59_999]).unwrap();
    // This one asks first and never sends, so it cannot be the one that keeps the other out.
    let refused = eventually(|| {
        let mut socket = connect(&gateway.url);
        socket.write_all(head("expect: 100-continue\r\ncontent-length: 60000\r\n").as_bytes()).unwrap();
        Some(hear(&mut socket)).filter(|(status, _)| *status != 100)
    });
    assert!(refusal(refused).starts_with("503 overloaded: the gateway holds all the bodies"));
    let reply = gateway.send("POST", CHAT, &[], &body);
    assert_eq!((reply.header("retry-after"), &gateway.record(&reply)["outcome"]), ("1", &json!("shed")));
    assert_eq!(ask(&gateway, &[]).status, 200);
    drop(claimants);
    eventually(|| (gateway.send("POST", CHAT, &[], &body).status == 200).then_some(()));
}

#[test]
fn a_head_that_is_too_large_or_has_too_many_headers_gets_431() {
    let (engine, _more) = engine();
    let long = |size| format!("cookie: {}\r\n", "x".repeat(size));
    // Three more come with every request.
    let many = |count: usize| (3..count).map(|n| format!("x-{n}: 1\r\n")).collect::<String>();
    for (config, limit) in [("", 64 << 10), ("[limits]\nheaders = '8 KiB'", 8 << 10)] {
        let gateway = start(&pooled(config, &engine.url), &[]);
        let statuses = [long(limit - 200), long(limit), long(1 << 20), many(100), many(101)].map(|headers| {
            let mut socket = connect(&gateway.url);
            post(&mut socket, &headers, padded(200));
            hear(&mut socket).0
        });
        assert_eq!(statuses, [200, 431, 431, 200, 431], "{config}");
    }
}

#[test]
fn a_body_with_too_many_fields_is_refused() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("", &engine.url), &[]);
    let wide = |count: usize| gateway.chat((3..count).map(|n| (format!("f{n}"), 1)).collect());
    let (at, over) = (wide(1024), wide(1025));
    assert_eq!((at.status, over.status), (200, 400));
    assert!(over.text.contains("at most 1024 fields"), "{}", over.text);
}

#[test]
fn a_connection_past_the_limit_is_told_so_and_the_open_ones_go_on() {
    let (engine, more) = engine();
    let gateway = start(&pooled("[limits]\nconnections = 2", &engine.url), &[]);
    let mut open = [(); 2].map(|()| streaming(&gateway, ""));
    let reply = ask(&gateway, &[]);
    assert_eq!((reply.header("retry-after"), &gateway.record(&reply)["outcome"]), ("1", &json!("shed")));
    assert!(refusal((reply.status, reply.text)).starts_with("503 overloaded: the gateway has all the conn"));
    assert_eq!(gateway.get("/readyz").status, 200);
    drop(more);
    open.iter_mut().for_each(finish);
    drop(open);
    eventually(|| (ask(&gateway, &[]).status == 200).then_some(()));
}

#[test]
fn a_client_that_stalls_is_told_and_let_go() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[deadlines]\nread = '1 s'", &engine.url), &[]);
    let half_a_body = head("content-length: 9\r\n") + "{";
    let [mut silent, mut in_head, mut in_body] = ["", "POST /v1/chat", &half_a_body].map(|said| {
        let mut socket = connect(&gateway.url);
        socket.write_all(said.as_bytes()).unwrap();
        socket
    });
    assert_eq!(refusal(hear(&mut in_head)), "408 : the request's head took over 1s");
    assert!(refusal(hear(&mut in_body)).starts_with("408 body_too_slow: the body paused for 1s"));
    assert_eq!([&mut silent, &mut in_head, &mut in_body].map(rest), [""; 3]);
    assert_eq!(gateway.records(1)[0]["outcome"], "timeout");
}

#[test]
fn an_idle_connection_is_closed_and_one_that_awaits_a_token_is_not() {
    let (engine, more) = engine();
    let gateway = start(&pooled("[deadlines]\nidle = '200ms'", &engine.url), &[]);
    let (mut stream, mut idle) = (streaming(&gateway, ""), connect(&gateway.url));
    post(&mut idle, "", padded(200));
    assert_eq!((hear(&mut idle).0, rest(&mut idle)), (200, String::new()));
    drop(more);
    finish(&mut stream);
}

#[test]
fn a_client_that_takes_nothing_is_let_go_and_its_engine_too() {
    let (gone, went) = mpsc::channel();
    let engine = Scripted::vllm(move |_, socket| {
        begin_stream(socket);
        let event = TOKEN.replace("\"a\"", &format!("\"{}\"", "a".repeat(60_000)));
        let piece = format!("{:x}\r\n{event}\r\n", event.len());
        gone.send((0..10_000).any(|_| socket.write_all(piece.as_bytes()).is_err())).unwrap();
    });
    let gateway = start(&pooled("[deadlines]\nidle = '200ms'", &engine.url), &[]);
    let _unread = gateway.open(&chat(json!({"stream": true})));
    assert_eq!(gateway.records(1)[0]["outcome"], "client_closed");
    assert!(went.recv().unwrap());
}
