//! What is sent again, and what never is.

use std::time::Instant;

use super::*;

const BUSY: &str = r#"{"error":{"message":"The engine is currently busy","code":503}}"#;

#[test]
fn a_fault_before_the_client_has_seen_anything_goes_to_another_backend() {
    type Fault = (bool, fn(&mut TcpStream));
    let faults: [Fault; 14] = [
        (false, |_| {}),
        (false, |socket| write!(socket, "HTTP/1.1 2").unwrap()),
        (false, |socket| write!(socket, "HTTP/1.1 200 \r\ncontent-length: 99\r\n\r\n{{").unwrap()),
        (false, |socket| write!(socket, "HTTP/1.1 200 \r\nconnection: close\r\n\r\n{{\"choices\":").unwrap()),
        (false, |socket| answer(socket, 200, "{\"choices\":")),
        (false, |socket| answer(socket, 200, "")),
        (true, |socket| {
            let long = BUSY.replace("busy", &"busy ".repeat(999));
            stream(socket, &[&format!("data: {long}\n\n"), DONE, ""])
        }),
        (false, |socket| answer(socket, 502, "<html>")),
        (true, |socket| answer(socket, 503, BUSY)),
        (true, begin_stream),
        (true, |socket| stream(socket, &[""])),
        (true, |socket| stream(socket, &["data: {\"cho"])),
        (true, |socket| stream(socket, &[&format!("data: {BUSY}\n\n"), DONE, ""])),
        (true, |socket| {
            stream(
                socket,
                &["event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n"],
            )
        }),
    ];
    let rig = Rig::of(2, "", move |before, request, socket| match before % 2 {
        0 => faults[before / 2].1(socket),
        _ => serve(request, socket),
    });
    for (n, (streams, _)) in faults.into_iter().enumerate() {
        let reply = rig.gateway.chat(json!({"stream": streams}));
        let (record, whole) =
            (rig.gateway.record(&reply), if streams { [TOKEN, DONE].concat() } else { WHOLE.into() });
        assert_eq!((&reply.text, &record["outcome"]), (&whole, &json!("ok")), "fault {n}");
        assert_eq!((rig.attempts(), &record["route"]["attempts"]), (vec![n + 1; 2], &json!(2)), "fault {n}");
    }
    eventually(|| (rig.gateway.metric("requests_in_flight", &[]) == Some(0.0)).then_some(()));
}

#[test]
fn a_first_500_is_sent_again_only_if_its_backend_proves_dead() {
    const DEAD: &str = r#"{"error":{"message":"EngineCore encountered an issue.","code":500}}"#;
    for streams in [false, true] {
        let is_first = Arc::new(AtomicBool::new(true));
        let dying = |_| {
            let (is_first, is_dead) = (is_first.clone(), AtomicBool::new(false));
            Scripted::new(move |request, socket| match request.is_clients() {
                true if is_first.swap(false, Ordering::SeqCst) => {
                    is_dead.store(true, Ordering::SeqCst);
                    match streams {
                        true => stream(socket, &[&format!("data: {DEAD}\n\n"), DONE, ""]),
                        false => answer(socket, 500, DEAD),
                    }
                }
                true => serve(request, socket),
                false if request.path() == "/health" && is_dead.load(Ordering::SeqCst) => {
                    answer(socket, 503, "")
                }
                false => look_like_vllm(request, socket),
            })
        };
        let rig = Rig::before((0..2).map(dying).collect(), "");
        let reply = rig.gateway.chat(json!({"stream": streams}));
        assert_eq!((&*ending(&rig.gateway, &reply), rig.attempts()), ("ok", vec![1, 1]));
    }
}

#[test]
fn errors_that_a_request_causes_reach_its_client_and_eject_no_backend() {
    const ERROR: &str = r#"{"error":{"message":"no such effort: canary","code":400}}"#;
    let rig = Rig::of(2, "", |_, request, socket| match request.json()["seed"].as_u64().unwrap() {
        0 => answer(socket, 400, ERROR),
        1 => answer(socket, 429, ERROR),
        2 => answer(socket, 500, ERROR),
        _ => stream(socket, &[&format!("data: {ERROR}\n\n"), DONE, ""]),
    });
    for (n, status) in [400, 429, 500, 200].repeat(12).into_iter().enumerate() {
        let reply = rig.gateway.chat(json!({"stream": true, "seed": n % 4}));
        assert!(reply.status == status && reply.text.contains(ERROR), "{}", reply.text);
    }
    let records = rig.gateway.records(48);
    assert_eq!((&records[0]["route"]["attempts"], rig.gateway.entries("finding").len()), (&json!(1), 0));
    assert!(
        records
            .iter()
            .all(|record| record["outcome"] == "engine_error" && !record.to_string().contains("canary"))
    );
}

#[test]
fn a_request_that_breaks_every_backend_reaches_two_and_ejects_none() {
    let rig = Rig::of(5, "", |_, _, _| {});
    let reply = rig.gateway.chat(json!({}));
    assert_eq!((reply.status, &*ending(&rig.gateway, &reply)), (502, "truncated broken_reply"));
    assert_eq!(rig.attempts(), [1, 1, 0, 0, 0]);
    assert!((0..20).all(|n| rig.gateway.post(CHAT, &nth_chat(n, true)).status == 502));
    assert_eq!((rig.attempts().iter().sum::<usize>(), rig.gateway.finding("backend_down")), (42, None));
}

#[test]
fn a_request_that_every_backend_declines_reaches_three_and_gets_the_engines_own_answer() {
    let rig = Rig::of(5, "", |_, _, socket| answer(socket, 503, BUSY));
    let reply = rig.gateway.chat(json!({}));
    assert_eq!((reply.status, &*reply.text, &*ending(&rig.gateway, &reply)), (503, BUSY, "engine_error"));
    assert_eq!((rig.attempts(), rig.gateway.finding("backend_down")), (vec![1, 1, 1, 0, 0], None));
}

#[test]
fn retries_stay_within_their_budget() {
    const REQUESTS: usize = 400;
    let rig = Rig::of(3, "", |_, _, socket| answer(socket, 503, BUSY));
    let began = Instant::now();
    for _ in 0..REQUESTS / 20 {
        let replies = chat_at_once(&rig.gateway, (0..20).map(|n| nth_chat(n, false)));
        assert!(replies.iter().all(|reply| reply.text == BUSY));
    }
    // Those that ask at the same moment may each find the last of it.
    let budget = 100 * (began.elapsed().as_secs() as usize / 5 + 1) + REQUESTS / 5 + 20;
    let retries = rig.attempts().iter().sum::<usize>() - REQUESTS;
    assert!((100..=budget).contains(&retries), "{retries} retries, and a budget of {budget}");
}

#[test]
fn a_post_to_a_path_that_we_do_not_know_is_never_sent_twice() {
    let backends = [(); 2].map(|()| Scripted::vllm(|_, _| {}));
    let urls = backends.each_ref().map(|backend| &backend.url);
    let gateway = Gateway::with(&format!("pass_paths = ['/charge']\n[pools.p]\nbackends = {urls:?}"));
    assert_eq!(gateway.post("/charge", &json!({})).status, 502);
    assert_eq!(backends.iter().map(|backend| backend.received().len()).sum::<usize>(), 1);
}

#[test]
fn a_reload_does_not_send_such_a_post_twice_either() {
    let reloaded = Arc::new(std::sync::Barrier::new(2));
    let wait = reloaded.clone();
    let [old, new] = [Scripted::vllm(move |_, _| _ = wait.wait()), Scripted::vllm(serve)];
    let config = |url: &str| format!("pass_paths = ['/charge']\n[pools.p]\nbackends = [{url:?}]");
    let gateway = Gateway::with(&config(&old.url));
    let mut socket = gateway.open_at("/charge", &json!({}));
    eventually(|| old.received().pop());
    reload(&gateway, &config(&new.url));
    reloaded.wait();
    assert_eq!(read_until(&mut socket, "\r\n"), "HTTP/1.1 502 Bad Gateway\r\n");
    assert_eq!(new.received().len(), 0);
}

#[test]
fn a_lone_backend_that_closes_a_connection_as_we_use_it_is_asked_again() {
    let rig = Rig::of(1, "", |before, request, socket| {
        if before > 0 {
            serve(request, socket);
        }
    });
    assert_eq!((rig.gateway.chat(json!({})).status, rig.attempts()), (200, vec![2]));
}

#[test]
fn no_request_goes_out_on_a_connection_that_an_engine_is_about_to_close() {
    // More than the gateway's own requests will use up in the pause.
    const AT_ONCE: usize = 24;
    let (all_open, stale) = (std::sync::Barrier::new(AT_ONCE), Arc::new(AtomicUsize::new(0)));
    let found = stale.clone();
    let rig = Rig::of(1, "", move |before, _, socket| {
        if before < AT_ONCE {
            all_open.wait();
        }
        loop {
            write!(socket, "HTTP/1.1 200 \r\ncontent-length: {}\r\n\r\n{WHOLE}", WHOLE.len()).unwrap();
            let idle_since = Instant::now();
            let Some(request) = next_request(socket) else { return };
            if idle_since.elapsed() > Duration::from_millis(4900) {
                found.fetch_add(1, Ordering::SeqCst);
                return;
            }
            if !request.is_clients() {
                return look_like_vllm(&request, socket);
            }
        }
    });
    for pause in [0, 4900] {
        std::thread::sleep(Duration::from_millis(pause));
        let replies = chat_at_once(&rig.gateway, (0..AT_ONCE).map(|n| nth_chat(n, false)));
        assert!(replies.iter().all(|reply| reply.status == 200));
    }
    assert_eq!(stale.load(Ordering::SeqCst), 0);
}

#[test]
fn what_an_engine_has_had_stays_in_the_record_when_the_next_attempt_is_refused() {
    // The first ends the other when it is asked, and hangs up.
    let others = Arc::new(std::sync::Mutex::new(Vec::<Mock>::new()));
    let (other, ending) = (Mock::start(&[]), others.clone());
    let first = Scripted::vllm(move |_, _| ending.lock().unwrap().clear());
    let config = "[routing]\npolicy = 'round_robin'\n[models.mock]\nforce = { temperature = 0.2 }";
    let gateway = Gateway::before(&[&first.url, &other.url], config);
    others.lock().unwrap().push(other);
    let failed = (0..4).map(|_| gateway.chat(json!({"temperature": 1}))).find(|reply| reply.status != 200);
    let record = gateway.record(&failed.unwrap());
    assert_eq!(
        (&record["params"]["temperature"]["sent"], &record["backend"]),
        (&json!(0.2), &json!(first.url))
    );
}
