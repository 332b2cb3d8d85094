"""Where the gateway does not know something, the console says so."""

import json
import re

import pytest
from playwright.sync_api import expect

from console import Console
from gateway import counter, eventually
from rig import CHAT, TARGET, Rig, call, chat, reload


def test_a_window_says_that_it_begins_at_the_start(console: Console, rig: Rig) -> None:
    gateway, server = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']")
    gateway.post(CHAT, chat("mock"))
    gateway, _ = rig.restart(gateway, server)
    main = console.open(gateway, "parameters")
    console.select("Window").select_option("24 hours")
    expect(main).to_contain_text(re.compile(r"No request has run since the start at .*\d\d:\d\d:\d\d UTC"))
    main.get_by_role("link", name="Requests").click()
    assert len(console.rows("Recent requests")) == 1
    for view in ["overview", "parameters", "cache", "load", "keys"]:
        console.open(gateway, view)
        expect(console.page.locator("nav [aria-current]")).to_have_attribute("href", f"#{view}")
        expect(main).to_contain_text("since this replica started at")


def test_an_engines_past_is_in_no_window(console: Console, rig: Rig) -> None:
    first, second = rig.engine(), rig.engine()
    for engine in [first, first, second, second]:
        call(engine.url + CHAT, chat("mock", "cached " * 500))
    pool = "pools.p.check_every = '1s'\npools.p.backends = "
    gateway, _ = rig.gateway(f"{pool}['{first.url}']")
    reload(gateway, f"{pool}['{first.url}', '{second.url}']")
    past = sum(counter(engine.url, "vllm:prefix_cache_hits_total") for engine in [first, second])
    assert past > 0
    eventually(lambda: counter(gateway.admin, "tokenweir_engine_prefix_cache_hits_total") == past)

    main = console.open(gateway, "cache")
    console.select("Window").select_option("minute")
    expect(main).to_contain_text("nothing counted yet")
    gateway.post(CHAT, chat("mock", "new " * 500))
    expect(console.tile("Engines' own ratio")).to_have_text("0%")


@pytest.mark.parametrize("args", [["--no-render"], ["--engine", "sglang"]], ids=["vllm", "sglang"])
def test_unreadable_defaults_are_no_all_clear(console: Console, rig: Rig, args: list[str]) -> None:
    engine = rig.engine(*args)
    config = f"pools.p.backends = ['{engine.url}']"
    gateway, _ = rig.gateway(config, {"defaults.json": '{"temperature": 0.6, "top_p": 0.95, "top_k": 20}'})
    main = console.open(gateway)
    expect(console.tile("Findings")).to_have_text("0")
    expect(main.locator(".note.plain")).to_contain_text(
        re.compile(f"On {engine.name}, these defaults cannot be read: .*top_k")
    )
    expect(main.locator(".note.good")).to_have_count(0)
    reload(gateway, f"{config}\npools.p.generation_config = 'defaults.json'")
    expect(main.locator(".note.good")).to_be_visible()


def test_explain_goes_by_a_secret_in_the_headers(console: Console, rig: Rig) -> None:
    config = f"""
        pools.p.backends = ['{rig.engine().url}']
        keys.first = {{ secrets = ['file:a'], force.top_p = 0.5 }}
        keys.second = {{ secrets = ['file:b'], force.top_p = 0.7 }}
    """
    gateway, _ = rig.gateway(config, {name: f"secret-{name}" for name in "ab"})
    main, body = console.open(gateway, "explain"), json.dumps(chat("mock"))
    key = main.locator(".facts > div", has=console.page.get_by_text("key", exact=True)).locator("dd")
    for header in ["authorization: Bearer secret-b", "X-Api-Key: secret-b"]:
        console.explain(body)
        expect(key).to_have_text("first")
        console.explain(body, header)
        expect(key).to_have_text("second")
        expect(main).to_contain_text("The secret in the headers decides the key")
    console.explain(body, "authorization: Bearer mistyped")
    expect(main).to_contain_text("refused with 401")


def test_explain_has_a_caveat_where_the_engine_has_the_last_word(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine('--context-length', '2000').url}']")
    main = console.open(gateway, "explain")
    verdict = main.locator("h2 .badge")

    for body in [{"model": "mock"}, {"model": "mock", "messages": []}]:
        console.explain(json.dumps(chat("mock", max_tokens=1000)))
        expect(verdict).to_have_text("would be sent")
        console.explain(json.dumps(body))
        expect(verdict).to_have_text("may not run as planned")
        expect(main).to_contain_text("The body has no prompt in messages")

    long = chat("mock", "word " * 1200, max_tokens=1000)
    console.explain(json.dumps(long))
    expect(main).to_contain_text("The context holds 2,000 tokens")
    expect(verdict).to_have_text("may not run as planned")
    assert [row[3] for row in console.rows("Parameters") if row[0] == "max_tokens"] == ["at most 1000"]
    console.page.screenshot(path=TARGET / "console/explain-caveat.png", full_page=True)
    assert gateway.post(CHAT, long)[1]["params"]["max_tokens"].get("effective") != 1000


def test_an_explanation_does_not_outlive_its_configuration(console: Console, rig: Rig) -> None:
    config = f"pools.p.backends = ['{rig.engine().url}']"
    gateway, _ = rig.gateway(config)
    main = console.open(gateway, "explain")
    console.explain(json.dumps(chat("mock", top_k=5)))
    expect(main).to_contain_text("would be sent")
    reload(gateway, f"{config}\nmodels.mock.forbid = ['top_k']")
    expect(main).to_contain_text("refused with 400")
