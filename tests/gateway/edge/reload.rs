//! A new configuration under running traffic.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

#[test]
fn twenty_reloads_under_load_drop_nothing_and_each_record_names_the_rules_that_ran() {
    let mock = Mock::start(&["--token-ms", "2"]);
    // Every other one also changes the pool.
    let config = |round: usize| {
        let rules = format!("[models.mock]\nforce = {{ top_k = {} }}", round + 1);
        pooled(&rules, &mock.url) + &format!("confirm = 0.0{}", round / 2)
    };
    let (gateway, done) = (start(&config(0), &[]), AtomicBool::new(false));
    let client = |streams: bool| {
        let replies = (0..20_000).take_while(|_| !done.load(Relaxed));
        let whole = |reply: &Reply| reply.status == 200 && !reply.cut;
        replies
            .map(|_| gateway.chat(json!({"stream": streams})))
            .inspect(|reply| assert!(whole(reply), "{}", reply.text))
            .count()
    };
    let sent: usize = std::thread::scope(|scope| {
        let clients = [true, true, false, false].map(|streams| scope.spawn(move || client(streams)));
        for round in 1..=20 {
            save(&gateway, "gateway.toml", &config(round));
            match round % 4 < 2 {
                true => gateway.process.signal("HUP"),
                false => assert_eq!(reload(&gateway).status, 200),
            }
            let ran = |record: &Value| record["params"]["top_k"]["sent"] == round + 1;
            eventually(|| gateway.entries("request").iter().any(ran).then_some(()));
        }
        done.store(true, Relaxed);
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    let (records, ran) = (gateway.records(sent), mock.log());
    assert_eq!((records.len(), ran.len()), (sent, sent));
    let configs = [gateway.entries("start"), gateway.entries("reload")].concat();
    for record in records {
        let round = configs.iter().position(|entry| entry["config"] == record["config"]).unwrap();
        let ran = ran.iter().find(|line| line["request_id"] == record["id"]).unwrap();
        assert_eq!((&record["outcome"], &ran["params"]["top_k"]), (&json!("ok"), &json!(round + 1)));
    }
    eventually(|| (gateway.metric("requests_in_flight", &[]) == Some(0.0)).then_some(()));
}

#[test]
fn the_prefix_index_outlasts_new_rules_new_pool_settings_and_a_new_backend() {
    let mocks = [(); 3].map(|()| Mock::start(&[]));
    let config = |count: usize, more: &str| {
        let urls: Vec<_> = mocks[..count].iter().map(|mock| &mock.url).collect();
        format!("[pools.p]\nbackends = {urls:?}\n{more}")
    };
    let gateway = start(&config(2, ""), &[]);
    let turn = |conversation: usize| {
        let content = format!("{conversation} is long. ").repeat(200);
        gateway.record(&gateway.chat(json!({"messages": [{"role": "user", "content": content}]})))
    };
    let first: Vec<_> = (0..6).map(turn).collect();
    assert!(first.iter().all(|record| record["route"]["predicted_cached_tokens"] == 0));
    for new in [config(2, "[models.mock]\nforce = { top_k = 5 }"), config(2, "confirm = 0"), config(3, "")] {
        save(&gateway, "gateway.toml", &new);
        assert_eq!(reload(&gateway).status, 200);
        for (conversation, first) in first.iter().enumerate() {
            let again = turn(conversation);
            assert_eq!(
                (&again["backend"], &again["route"]["reason"]),
                (&first["backend"], &json!("prefix")),
                "{new}"
            );
            assert!(again["route"]["predicted_cached_tokens"].as_u64().unwrap() > 400, "{again}");
        }
    }
}

#[test]
fn open_requests_still_count_as_load_after_a_reload() {
    let [(a, more_a), (b, more_b)] = [(); 2].map(|()| engine());
    let config =
        format!("[routing]\npolicy = 'least_requests'\n[pools.p]\nbackends = {:?}\n", [&a.url, &b.url]);
    let gateway = start(&config, &[]);
    let mut stream = streaming(&gateway, "");
    let busy = if a.received().is_empty() { &b } else { &a };
    for more in ["[models.mock]", "confirm = 0"] {
        save(&gateway, "gateway.toml", &(config.clone() + more));
        assert_eq!(reload(&gateway).status, 200);
        assert_eq!(gateway.metric("requests_in_flight", &[&format!("{}\"", busy.url)]), Some(1.0));
        assert!((0..8).all(|_| gateway.record(&ask(&gateway, &[]))["backend"] != *busy.url), "{more}");
    }
    drop((more_a, more_b));
    finish(&mut stream);
    eventually(|| (gateway.metric("requests_in_flight", &[]) == Some(0.0)).then_some(()));
}

#[test]
fn a_bad_file_leaves_the_old_one_running_and_says_why() {
    let (engine, _more) = engine();
    let good = pooled("[models.mock]\nforce = { top_k = 7 }", &engine.url);
    let gateway = start(&good, &[]);
    let before = gateway.record(&ask(&gateway, &[]));
    let bad = [
        (good.replace("top_k", "top_kk"), "gateway.toml:2: unknown parameter `top_kk`"),
        (good[..25].to_owned(), "gateway.toml:2: "),
        (String::new(), "there is no backend"),
        (format!("{good}api_key = 'file:lost'"), "cannot read lost"),
        (format!("{good}[audit]\nrequired = true"), "[audit] changes only with a restart"),
    ];
    for (round, (text, why)) in bad.iter().enumerate() {
        save(&gateway, "gateway.toml", text);
        gateway.process.signal("HUP");
        let entry = eventually(|| gateway.entries("reload").get(2 * round).cloned());
        eventually(|| gateway.process.stderr().contains(why).then_some(()));
        let reply = reload(&gateway);
        assert_eq!(reply.status, 400);
        for told in
            [&entry["error"], &reply.json()["error"], &gateway.finding("reload_failed").unwrap()["message"]]
        {
            assert!(told.as_str().unwrap().contains(why), "{told}");
        }
        let after = gateway.record(&ask(&gateway, &[]));
        assert_eq!((&after["config"], &after["params"]["top_k"]["sent"]), (&before["config"], &json!(7)));
        assert_eq!(gateway.get("/readyz").status, 200);
    }
    save(&gateway, "gateway.toml", &good.replace("= 7", "= 8"));
    assert_eq!(reload(&gateway).json(), json!({"changes": ["models.mock.force.top_k: 7 -> 8"]}));
    assert_eq!(gateway.finding("reload_failed"), None);
}

#[test]
fn a_file_saved_on_windows_with_a_dotted_name_serves() {
    let mock = Mock::start(&["--model", "org/qwen2.5"]);
    let rules = "\u{feff}[deadlines]\nread = \"5 s\"\n[models.\"org/qwen2.5\"]\nforce = { top_k = 7 }";
    let gateway = start(&pooled(rules, &mock.url).replace('\n', "\r\n"), &[]);
    assert_eq!(gateway.chat(json!({"model": "org/qwen2.5"})).status, 200);
    assert_eq!(mock.log()[0]["params"]["top_k"], 7);
}

#[test]
fn a_reload_that_would_lose_a_serving_backend_is_refused() {
    let engine = Scripted::new(|request, socket| match request.head.contains("secret-b") {
        true => {}
        false if request.is_clients() => answer(socket, 200, WHOLE),
        false => look_like_vllm(request, socket),
    });
    let config = |key| pooled("", &engine.url) + &format!("api_key = 'env:{key}'");
    let gateway = start(&config("KEY_A"), &[]);
    save(&gateway, "gateway.toml", &config("KEY_B"));
    let refused = std::thread::scope(|scope| {
        let reloading = scope.spawn(|| reload(&gateway));
        while !reloading.is_finished() {
            assert_eq!(ask(&gateway, &[]).status, 200);
            std::thread::sleep(Duration::from_millis(100));
        }
        reloading.join().unwrap()
    });
    assert!(
        refused.text.contains("cannot be read under its pool's new settings (the exchange"),
        "{}",
        refused.text
    );
    assert_eq!(
        (refused.status, ask(&gateway, &[]).status, gateway.finding("backend_down")),
        (400, 200, None)
    );
}

#[test]
fn a_reload_neither_drops_all_keys_nor_leaves_a_pool_without_a_backend() {
    let (engine, _more) = engine();
    let (keys, mute) = ("[keys.a]\nsecrets = ['env:KEY_A']", Scripted::new(|_, _| {}));
    let gateway = start(&pooled(keys, &engine.url), &[]);
    for (config, why) in [
        (pooled("", &engine.url), "[keys], from some to none, changes only with a restart"),
        (pooled(keys, &mute.url), "pool `p` would have no backend that is up"),
    ] {
        save(&gateway, "gateway.toml", &config);
        assert!(reload(&gateway).text.contains(why), "{why}");
        assert_eq!([ask(&gateway, &[]).status, ask(&gateway, &[KEY_A]).status], [401, 200]);
    }
}

#[test]
fn watch_takes_up_a_swapped_link_and_a_file_that_the_configuration_names() {
    let (engine, _more) = engine();
    let config =
        |top_k| pooled(&format!("[keys.a]\nsecrets = ['file:key']\nforce.top_k = {top_k}"), &engine.url);
    let dir = folder("", &[("one", &config(1)), ("two", &config(2)), ("key", "secret-a")]);
    let link = |dir: &TempDir, to| {
        std::os::unix::fs::symlink(to, dir.path().join("next")).unwrap();
        std::fs::rename(dir.path().join("next"), dir.path().join("gateway.toml")).unwrap();
    };
    link(&dir, "one");
    let gateway = Gateway::start(&["--config", "gateway.toml", "--watch"], dir);
    link(&gateway.process.dir, "two");
    eventually(|| (gateway.record(&ask(&gateway, &[KEY_A]))["params"]["top_k"]["sent"] == 2).then_some(()));
    save(&gateway, "key", "another");
    eventually(|| (ask(&gateway, &[KEY_A]).status == 401).then_some(()));
    assert_eq!(
        eventually(|| gateway.entries("reload").get(1).cloned())["changes"],
        json!(["keys.a.secrets: other secrets"])
    );
}

#[test]
fn watch_tries_again_until_the_new_backend_is_up() {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    let (old, _more) = engine();
    let new = Scripted::new(|request, socket| {
        IS_UP.load(Relaxed).then(|| look_like_vllm(request, socket)).unwrap_or_default()
    });
    let gateway =
        Gateway::start(&["--config", "gateway.toml", "--watch"], folder(&pooled("", &old.url), &[]));
    save(&gateway, "gateway.toml", &pooled("", &new.url));
    eventually(|| gateway.finding("reload_failed"));
    IS_UP.store(true, Relaxed);
    eventually(|| gateway.finding("reload_failed").is_none().then_some(()));
    assert_eq!(gateway.get("/api/state").json()["backends"][0]["backend"], *new.url);
}
