//! Backends that die, freeze, are only busy, and return.

use std::sync::RwLock;
use std::thread::sleep;

use super::*;

#[test]
fn backends_that_are_all_down_give_503_and_one_is_used_once_it_is_back() {
    let mocks = [Mock::start(&[]), Mock::start(&[])];
    let urls = mocks.each_ref().map(|mock| mock.url.clone());
    let gateway = Gateway::before(&[&urls[0], &urls[1]], "");
    drop(mocks);
    let reply = gateway.chat(json!({}));
    assert_eq!((reply.status, &*ending(&gateway, &reply)), (503, "unavailable no_backend"));
    assert!(!reply.text.contains("127.0.0.1") && reply.header("retry-after") == "1");
    eventually(|| gateway.finding("backend_down").filter(|_| gateway.get("/readyz").status == 503));
    let _back = Mock::at(&urls[1], &[]);
    eventually(|| (gateway.chat(json!({})).status == 200).then_some(()));
    assert_eq!(gateway.get("/readyz").status, 200);
}

#[test]
fn a_backend_that_is_down_at_the_start_is_used_once_it_is_up() {
    // Bound but not listening, so that it refuses, and no other test is given the port.
    let held = tokio::net::TcpSocket::new_v4().unwrap();
    held.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", held.local_addr().unwrap());
    let gateway = Gateway::before(&[&url], "");
    assert_eq!((gateway.chat(json!({})).status, gateway.get("/readyz").status), (503, 503));
    assert!(gateway.finding("backend_down").is_some());
    drop(held);
    let _mock = Mock::at(&url, &[]);
    eventually(|| (gateway.chat(json!({})).status == 200).then_some(()));
    assert_eq!((gateway.finding("backend_down"), gateway.get("/readyz").status), (None, 200));
}

#[test]
fn one_dead_backend_of_two_fails_no_request_and_is_used_again_after_its_restart() {
    let [kept, killed] = [Mock::start(&[]), Mock::start(&[])];
    let (gateway, url) = (Gateway::before(&[&kept.url, &killed.url], ""), killed.url.clone());
    drop(killed);
    assert!((0..80).all(|n| gateway.post(CHAT, &nth_chat(n, n % 2 == 0)).status == 200));
    let (back, mut n) = (Mock::at(&url, &[]), 80..);
    eventually(|| {
        assert_eq!(gateway.post(CHAT, &nth_chat(n.next()?, false)).status, 200);
        back.log().pop()
    });
}

#[test]
fn a_backend_that_returns_beside_a_busy_one_works_up_to_its_share() {
    let is_back = Arc::new(AtomicBool::new(false));
    let backend = |is_up: Arc<AtomicBool>| {
        Scripted::new(move |request, socket| match request.is_clients() {
            true => {
                stream(socket, &[TOKEN]);
                stay_silent(socket);
            }
            false if is_up.load(Ordering::SeqCst) => look_like_vllm(request, socket),
            false => answer(socket, 503, ""),
        })
    };
    let rig = Rig::before(vec![backend(Arc::new(true.into())), backend(is_back.clone())], "");
    let open = |n| {
        let mut socket = rig.gateway.open(&nth_chat(n, true));
        read_until(&mut socket, TOKEN);
        socket
    };
    let _earlier: Vec<_> = (0..20).map(open).collect();
    assert_eq!(rig.attempts(), [20, 0]);
    is_back.store(true, Ordering::SeqCst);
    eventually(|| rig.gateway.finding("backend_down").is_none().then_some(()));
    let mut later: Vec<_> = (20..40).map(open).collect();
    // By load alone it would get all twenty.
    let taken = |backend: usize| rig.backends[backend].received().len();
    assert!(taken(1) < 20);
    eventually(|| {
        sleep(Duration::from_millis(200));
        later.push(open(20 + later.len()));
        (taken(1) >= taken(0)).then_some(())
    });
}

#[test]
fn forty_requests_are_all_served_while_one_backend_of_two_is_frozen() {
    let [kept, frozen] = [Mock::start(&[]), Mock::start(&[])];
    let gateway = Gateway::before(&[&kept.url, &frozen.url], "");
    frozen.process.signal("STOP");
    let replies = chat_at_once(&gateway, (0..40).map(|n| nth_chat(n, n % 2 == 0)));
    assert!(replies.iter().all(|reply| ending(&gateway, reply) == "ok"));
    assert!(gateway.records(40).iter().any(|record| record["route"]["attempts"] == 2));
    assert_eq!(gateway.finding("backend_down").unwrap()["backend"], frozen.url);
    frozen.process.signal("CONT");
    eventually(|| gateway.finding("backend_down").is_none().then_some(()));
}

#[test]
fn a_frozen_backend_ends_its_requests_and_gives_503_not_a_hang() {
    let mock = Mock::start(&["--token-ms", "50"]);
    let gateway = Gateway::before(&[&mock.url], "");
    let mut socket = gateway.open(&chat(json!({"stream": true, "max_tokens": 9000, "ignore_eos": true})));
    read_until(&mut socket, "data: ");
    mock.process.signal("STOP");
    let reply = gateway.chat(json!({}));
    assert_eq!((reply.status, &*ending(&gateway, &reply)), (502, "truncated broken_reply"));
    let next = gateway.chat(json!({}));
    assert_eq!((next.status, &*ending(&gateway, &next)), (503, "unavailable no_backend"));
    read_until(&mut socket, "broken_reply");
    assert!(gateway.records(3).iter().filter(|record| record["outcome"] == "truncated").count() == 2);
    mock.process.signal("CONT");
    eventually(|| (gateway.chat(json!({})).status == 200).then_some(()));
}

#[test]
fn a_request_on_a_backend_that_freezes_after_a_reload_has_replaced_it_goes_to_the_successor() {
    let [kept, frozen] = [Mock::start(&[]), Mock::start(&["--token-ms", "50"])];
    let gateway = Gateway::before(&[&frozen.url], "");
    let mut socket = gateway.open(&chat(json!({"max_tokens": 1500, "ignore_eos": true})));
    eventually(|| frozen.log().pop());
    reload(&gateway, &format!("[pools.p]\nbackends = [{:?}]", kept.url));
    frozen.process.signal("STOP");
    assert_eq!(read_until(&mut socket, "\r\n"), "HTTP/1.1 200 OK\r\n");
    assert_eq!(gateway.records(1)[0]["backend"], kept.url);
}

#[test]
fn a_backend_too_busy_for_its_health_route_stays_in_while_it_gives_output() {
    let unanswered = Arc::new(AtomicUsize::new(0));
    let (count, is_busy) = (unanswered.clone(), AtomicBool::new(false));
    let busy = Scripted::new(move |request, socket| match request.is_clients() {
        true if request.json()["stream"] == true => {
            is_busy.store(true, Ordering::SeqCst);
            begin_stream(socket);
            while write!(socket, "{:x}\r\n{TOKEN}\r\n", TOKEN.len()).is_ok() {
                sleep(Duration::from_millis(100));
            }
        }
        true => serve(request, socket),
        false if is_busy.load(Ordering::SeqCst) => {
            stay_silent(socket);
            count.fetch_add(usize::from(request.path() == "/health"), Ordering::SeqCst);
        }
        false => look_like_vllm(request, socket),
    });
    let gateway = Gateway::before(&[&busy.url], "");
    let _stream = gateway.open(&chat(json!({"stream": true})));
    eventually(|| (unanswered.load(Ordering::SeqCst) >= 3).then_some(()));
    assert_eq!((gateway.chat(json!({})).status, gateway.finding("backend_down")), (200, None));
}

/// Its server answers, but its scheduler runs only while no one holds `scheduler`.
fn engine(scheduler: &Arc<RwLock<()>>, asked: &Arc<AtomicUsize>) -> Scripted {
    let (scheduler, asked) = (scheduler.clone(), asked.clone());
    Scripted::new(move |request, socket| match request.path() {
        "/health_generate" => {
            asked.fetch_add(1, Ordering::SeqCst);
            drop(scheduler.read());
            answer(socket, 200, "");
        }
        _ if request.is_clients() => {
            // As vLLM does, it begins a stream before the request is scheduled.
            let streams = request.json()["stream"] == true;
            if streams {
                begin_stream(socket);
            }
            drop(scheduler.read());
            sleep(Duration::from_secs(request.json()["seconds"].as_u64().unwrap_or(0)));
            if streams { chunk(socket, [TOKEN, DONE].concat()) } else { answer(socket, 200, WHOLE) }
        }
        _ => look_like_vllm(request, socket),
    })
}

#[test]
fn requests_leave_a_backend_that_answers_its_health_route_and_generates_nothing() {
    let (hung, asked) = (Arc::default(), Arc::default());
    let rig = Rig::before(vec![engine(&hung, &asked), engine(&Arc::default(), &asked)], "");
    let hanging = hung.write().unwrap();
    let replies = chat_at_once(&rig.gateway, (0..20).map(|n| nth_chat(n, n % 2 == 0)));
    assert!(replies.iter().all(|reply| ending(&rig.gateway, reply) == "ok"));
    let stuck = rig.backends[0].received().len();
    assert!(stuck > 0 && (20..40).all(|n| rig.gateway.post(CHAT, &nth_chat(n, false)).status == 200));
    assert_eq!(rig.backends[0].received().len(), stuck);
    drop(hanging);
    let mut n = 40..;
    eventually(|| {
        rig.gateway.post(CHAT, &nth_chat(n.next()?, false));
        (rig.backends[0].received().len() > stuck).then_some(())
    });
}

#[test]
fn a_long_reply_is_left_alone_while_the_scheduler_answers() {
    let asked = Arc::default();
    let rig =
        Rig::before(vec![engine(&Arc::default(), &asked), engine(&Arc::default(), &Arc::default())], "");
    asked.store(0, Ordering::SeqCst);
    let reply = rig.gateway.chat(json!({"seconds": 12}));
    assert_eq!((reply.status, rig.attempts()), (200, vec![1, 0]));
    assert!((1..=4).contains(&asked.load(Ordering::SeqCst)));
}
