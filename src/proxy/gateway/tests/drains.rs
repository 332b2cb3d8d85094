//! Backends that an operator takes out of service.

use tokio::time::sleep;

use super::harness::*;

const A: &str = "http://a";

#[tokio::test(start_paused = true)]
async fn open_requests_finish_and_queued_ones_go_elsewhere() {
    let (_engines, test) = start(&[("a", SLOW), ("b", SLOW)], "[pools.p]\nbackends = ['a', 'b']").await;
    let long = |id| Call { prompt_bytes: LONG_PROMPT, ..Call::new(id) };
    let calls = ["r0", "r1", "r2", "r3"].map(|id| test.spawn(long(id)));
    sleep(SECOND).await;
    assert_eq!(test.queued(), 2);
    assert_eq!(test.gateway.registry.set_draining(A, true)[0].in_flight(), 1);
    for call in calls {
        assert!(call.await.unwrap().body.ends_with("[DONE]\n\n"));
    }
    let records = test.take_entries().into_iter().filter(|entry| entry["type"] == "request");
    assert_eq!(records.filter(|record| record["backend"] == A).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_drain_outlasts_a_reload_a_move_and_a_restart_but_not_a_removal() {
    let config = "[pools.p]\nbackends = ['a', 'b']";
    let (engines, test) = start(&[("a", QUICK), ("b", QUICK)], config).await;
    test.gateway.registry.set_draining(A, true);
    for changed in [format!("{config}\ncheck_every = '2s'"), config.replace("pools.p", "pools.q")] {
        reload(&test.gateway, &changed).await.unwrap();
        engines.start("a", QUICK);
        sleep(6 * SECOND).await;
        assert_eq!(test.outages(), ["backend_draining http://a"]);
        for id in ["r0", "r1", "r2"] {
            assert_eq!(test.record_for(Call::new(id)).await["backend"], "http://b");
        }
    }
    reload(&test.gateway, "[pools.p]\nbackends = ['b']").await.unwrap();
    reload(&test.gateway, config).await.unwrap();
    assert!(test.outages().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_last_backend_can_be_drained_and_the_gateway_is_then_unavailable() {
    let (_engines, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    test.gateway.serving.store(true, std::sync::atomic::Ordering::Relaxed);
    let waiting = test.queue(Call::new("waiting")).await;
    test.gateway.registry.set_draining(A, true);
    assert_eq!(waiting.await.unwrap().status, Some(503));
    assert_eq!(test.gateway.why_not_ready(), Some("every backend is draining"));
    test.gateway.registry.set_draining(A, false);
    assert_eq!(test.record_for(Call::new("later")).await["outcome"], "ok");
    assert_eq!(test.gateway.why_not_ready(), None);
}

#[tokio::test(start_paused = true)]
async fn a_reload_may_not_leave_a_serving_pool_with_only_draining_backends() {
    let config = "[pools.p]\nbackends = ['a', 'b']\n[pools.q]\nbackends = ['c']";
    let (_engines, test) = start(&[("a", QUICK), ("b", QUICK), ("c", QUICK)], config).await;
    test.gateway.registry.set_draining(A, true);
    let without_b = config.replace(", 'b'", "");
    let moved = "[pools.p]\nbackends = ['b', 'c']\n[pools.q]\nbackends = ['a']";
    for changed in [&without_b, moved] {
        let error = reload(&test.gateway, changed).await.unwrap_err().to_string();
        assert!(error.contains("end its drain first"), "{error}");
    }
    assert_eq!(test.record_for(Call::new("r0")).await["outcome"], "ok");

    // A pool that already serves nothing has nothing to lose.
    test.gateway.registry.set_draining("http://b", true);
    reload(&test.gateway, &without_b).await.unwrap();
}
