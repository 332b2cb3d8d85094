//! SIGTERM: readiness fails, the port closes, requests drain, and the log is flushed.

use super::*;

fn terminate(gateway: &Gateway) {
    gateway.process.signal("TERM");
    eventually(|| (gateway.get("/readyz").status == 503).then_some(()));
}

/// The outcomes of all requests, once the process has gone and left a whole log.
fn outcomes(mut gateway: Gateway) -> Vec<Value> {
    assert!(eventually(|| gateway.process.child.try_wait().unwrap()).success());
    let verify = tokenweir(&["audit", "verify", "--dir", "audit"]).current_dir(&gateway.process.dir).output();
    assert_eq!(ran(verify.unwrap()).0, 0);
    let (records, stop) = (gateway.entries("request"), gateway.entries("stop").pop().unwrap());
    assert!(records.iter().all(|record| record["seq"].as_u64() < stop["seq"].as_u64()));
    records.iter().map(|record| record["outcome"].clone()).collect()
}

#[test]
fn the_port_and_idle_connections_close_while_requests_that_have_begun_finish() {
    let (engine, more) = engine();
    let gateway = start(&pooled("[shutdown]\ndrain = '1h'", &engine.url), &[]);
    let (mut stream, mut idle, mut uploading) =
        (streaming(&gateway, ""), connect(&gateway.url), connect(&gateway.url));
    post(&mut idle, "", padded(200));
    assert_eq!(hear(&mut idle).0, 200);
    uploading.write_all(head("expect: 100-continue\r\ncontent-length: 200\r\n").as_bytes()).unwrap();
    assert_eq!(hear(&mut uploading).0, 100);

    terminate(&gateway);
    assert_eq!(rest(&mut idle), "");
    eventually(|| TcpStream::connect(address(&gateway.url)).err());
    assert_eq!(
        [gateway.get("/healthz").status, gateway.get("/metrics").status, reload(&gateway).status],
        [200, 200, 400]
    );
    uploading.write_all(padded(200).as_bytes()).unwrap();
    assert_eq!(hear(&mut uploading), (200, WHOLE.into()));
    assert!(gateway.entries("stop").is_empty());
    drop(more);
    finish(&mut stream);
    assert_eq!(outcomes(gateway), ["ok"; 3]);
}

#[test]
fn new_requests_are_served_during_the_notice_and_a_second_signal_ends_it() {
    let (engine, _more) = engine();
    let mut gateway = start(&pooled("[shutdown]\nnotice = '1h'\ndrain = '1h'", &engine.url), &[]);
    terminate(&gateway);
    assert_eq!(ask(&gateway, &[]).status, 200);
    let _stream = streaming(&gateway, "");
    eventually(|| {
        gateway.process.signal("INT");
        gateway.process.child.try_wait().unwrap()
    });
    assert_eq!(outcomes(gateway), ["ok", "truncated"]);
}

#[test]
fn a_stream_that_outlasts_the_drain_is_cut_and_its_client_is_not_blamed() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[shutdown]\ndrain = '100ms'", &engine.url), &[]);
    let mut stream = streaming(&gateway, "");
    gateway.process.signal("TERM");
    let rest = rest(&mut stream);
    assert!(rest.contains("\"code\":\"shutting_down\"") && !rest.contains("0\r\n\r\n"), "{rest}");
    eventually(|| gateway.process.stderr().contains("still open after 100ms are cut off").then_some(()));
    assert_eq!(outcomes(gateway), ["truncated"]);
}
