"""Each question that the console is to answer, checked against the log, the commands or the engines."""

import json
import re
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from playwright.sync_api import expect

from checks import cache_tokens, check_cached_tokens, check_drift
from console import Console, percent
from engine import stop
from gateway import counter, eventually, get
from rig import CHAT, HOSTILE_FIELD, HOSTILE_ID, HOSTILE_MODEL, TOKENWEIR, Rig, World, chat


def test_is_anything_not_as_intended(console: Console, world: World) -> None:
    check_drift(console, world.gateway, world.drifted.url, "temperature is meant to be 0.6 and runs as 1")
    articles = console.page.get_by_role("article")
    expect(articles.filter(has_text=world.odd.name).first).to_contain_text(HOSTILE_MODEL)
    expect(console.page.get_by_role("banner")).to_contain_text("one replica only")


def test_a_finding_appears_by_itself_with_its_fix(console: Console, rig: Rig) -> None:
    engine = rig.engine()
    gateway, _ = rig.gateway(f"pools.p = {{ backends = ['{engine.url}'], check_every = '1s' }}")
    main = console.open(gateway)
    expect(main.locator(".note.good")).to_be_visible()
    stop(engine.process)
    expect(main.get_by_role("article").first).to_contain_text(
        re.compile("backend_down.*Fix: Read the engine")
    )
    expect(console.tile("Backends")).to_have_text("0 of 1")


def test_refusing_every_request_is_not_as_intended(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']\nmodels.mock = {{}}")
    gateway.post(CHAT, chat("renamed"))
    main = console.open(gateway)
    expect(main).to_contain_text("Of 1 in this window, 1 was refused")
    expect(main.locator(".note.good")).to_have_count(0)
    main.get_by_role("link", name="Their records").click()
    assert [row[1:3] for row in console.rows("Recent requests")] == [["refused, 404", "renamed"]]


def test_what_are_requests_really_running_with(console: Console, world: World) -> None:
    main = console.open(world.gateway, "parameters")

    def ran(group: str, param: str) -> list[list[str]]:
        return [row[1:5] for row in console.rows(group) if row[0] == param]

    assert ran("qwen3 · non-thinking", "temperature") == [
        ["0.7", "defaulted by the preset", "sent", "10 (100%)"]
    ]
    assert ran("qwen3 · thinking", "top_k") == [["30", "forced by the model's rule", "sent", "60 (100%)"]]
    records = world.gateway.entries("request")
    cool = sum(record["params"]["temperature"].get("effective") == 0.2 for record in records)
    assert sorted(ran("qwen3 · thinking", "temperature")) == [
        ["0.2", "forced by the experiment's arm", "sent", f"{cool} ({percent(cool, 60)})"],
        ["0.9", "forced by the experiment's arm", "sent", f"{60 - cool} ({percent(60 - cool, 60)})"],
    ]
    assert ran("qwen3 · non-thinking", "seed")[-1] == ["6 other values", "the client", "sent", "6 (60%)"]
    # SGLang does not reveal its defaults, and the console does not guess them.
    hostile = f"{HOSTILE_MODEL} · mode unknown"
    assert ran(hostile, "temperature") == [["unknown", "the engine's default", "unknown", "4 (100%)"]]
    expect(main).to_contain_text("From the records of 74 requests. Left out: 1 refused or failed")

    main.locator(".note", has_text=HOSTILE_FIELD).get_by_role("link").click()
    expect(main.get_by_role("heading", level=2)).to_contain_text([world.hostile["id"]])


def test_what_is_the_hit_ratio(console: Console, world: World) -> None:
    check_cached_tokens(console, world.gateway, [world.sound.url, world.drifted.url, world.odd.url])
    with console.page.expect_response("**/history?seconds=86400") as longer:
        console.page.get_by_label("Window").select_option("24 hours")
    assert longer.value.json()["window"]["whole"]["all"]["hits"] == cache_tokens(world.gateway)[0]


def test_requests_leave_a_window_as_they_age(rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']")
    gateway.post(CHAT, chat("mock"))

    def counted(seconds: int) -> list[int]:
        history, params = (
            json.loads(get(f"{gateway.admin}/api/console/{route}?seconds={seconds}"))
            for route in ["history", "parameters"]
        )
        return [history["window"]["whole"]["outcomes"].get("ok", 0), len(params["groups"])]

    eventually(lambda: counted(1) == [0, 0])
    assert counted(3600) == [1, 1]


def test_tokens_that_are_not_reported_are_no_misses(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine('--no-cache-report').url}']")
    gateway.post(CHAT, chat("mock"))
    main = console.open(gateway, "cache")
    expect(console.tile("Not reported")).to_have_text("100%")
    expect(console.tile("Hit ratio")).not_to_contain_text("%")
    expect(main.locator(".note")).to_contain_text("--enable-prompt-tokens-details")


def test_how_are_load_and_the_queue(console: Console, rig: Rig) -> None:
    # Its first prefill outlasts the test. The gateway lets a second request past that late one, and
    # holds the third for as long as the second waits in the engine.
    engine = rig.engine("--prefill-rate", "10", "--model", HOSTILE_MODEL)
    gateway, _ = rig.gateway(f"pools.p.backends = ['{engine.url}']")

    def send(letter: str) -> None:
        body = json.dumps(chat(HOSTILE_MODEL, letter * 24_000, stream=True)).encode()
        headers = {"content-type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(gateway.url + CHAT, body, headers), timeout=120).read()

    with ThreadPoolExecutor() as clients:
        try:
            for letter in "abc":
                clients.submit(send, letter)
            eventually(lambda: counter(gateway.admin, "tokenweir_requests_in_flight") == 2)
            console.open(gateway, "load")
            expect(console.tile("Waiting")).to_have_text("1")
            expect(console.tile("In flight")).to_have_text("2")
            assert console.rows("Backends")[0][:5] == [engine.name, "up", "vllm@0.35.0", HOSTILE_MODEL, "2"]
            expect(console.plot("Waiting in the queue").get_by_role("row").last).to_have_text("requests1")
        finally:
            engine.process.kill()
    expect(console.page.get_by_role("main")).to_contain_text("3 failed")
    expect(console.tile("Waiting")).to_have_text("0")
    assert sum(int(row[1]) for row in console.rows("Outcomes")) == 3


def test_are_my_experiments_valid_and_what_do_they_show(console: Console, world: World) -> None:
    command = [TOKENWEIR, "report", "cooler", "--dir", world.gateway.audit]
    printed = " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    main = console.open(world.gateway, "experiments")
    verdict = "VALID COMPARISON: the arms differed in temperature. "
    verdict += "This does not say that any arm is safe to ship."
    expect(main.locator(".note.info h2")).to_have_text(verdict)
    assert verdict in printed
    for row in console.rows("Arms") + [row[1:] for row in console.rows("Results")]:
        assert " ".join(" ".join(row).split()) in printed

    expect(main.locator("p.row > span")).to_have_text(["cooler valid", "idle no data"])

    def liked() -> dict[str, str]:
        return {row[1]: row[5] for row in console.rows("Results") if "liked" in row[0]}

    assert liked() == {"control": "", "cool": "HIGHER"}
    console.select("Baseline").select_option("cool")
    expect(main).to_contain_text("Results against cool")
    assert liked() == {"control": "LOWER", "cool": ""}
    console.select("Experiment").select_option("idle")
    expect(main).to_contain_text("clients must send what the experiment's `unit` names")


def test_an_experiment_with_one_arm_unheard_is_not_called_valid(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"""
        pools.p.backends = ['{rig.engine().url}']
        [experiments.e]
        unit = ["body:user"]
        arms.a = {{ weight = 1, force = {{ temperature = 0.9 }} }}
        arms.b = {{ weight = 1, force = {{ temperature = 0.2 }} }}
    """)
    gateway.post(CHAT, chat("mock", user="only"))
    main = console.open(gateway, "experiments")
    expect(main.locator(".note.warn h2")).to_contain_text("UNPROVEN")
    expect(main).to_contain_text(": 1 unit, 1 request, ")


def test_what_happened_to_this_request(console: Console, world: World) -> None:
    main = console.open(world.gateway, "request")

    find = console.find
    find(HOSTILE_ID)
    for text in [world.hostile["id"], HOSTILE_ID, HOSTILE_MODEL, world.odd.url]:
        expect(main).to_contain_text(text)
    expect(main.locator(".note.warn").first).to_contain_text(HOSTILE_FIELD)
    assert ["seed", *[str(2**63 - 1)] * 3, "the client", "sent"] in console.rows("Parameters")
    console.page.reload()
    expect(main).to_contain_text(world.hostile["id"])

    find(world.refused["id"].lower())
    expect(main).to_contain_text("refused, 400")
    expect(main.locator(".note.bad")).to_contain_text(world.refused["error"]["message"])

    confirmed = eventually(lambda: world.gateway.entries("confirmation"))[0]["id"]
    find(confirmed)
    expect(main).to_contain_text("The engine confirmed temperature")
    expect(main).to_contain_text("Feedback: liked = 0.")
    for request_id in [confirmed, HOSTILE_ID]:
        command = [TOKENWEIR, "audit", "show", "--json", "--dir", world.gateway.audit, request_id]
        lines = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
        answer = json.loads(get(f"{world.gateway.admin}/api/requests/{quote(request_id, safe='')}"))
        assert (answer["lines"], answer["complete"]) == (lines, True)

    find("nobody's")
    expect(main).to_contain_text("a record is written when its request ends")


def test_a_retried_request_lists_its_attempts_as_text(console: Console, world: World) -> None:
    record = dict(world.hostile)
    found = {"lines": [record], "owners": [record["id"]], "complete": True}
    console.page.route("**/api/requests/*", lambda route: route.fulfill(json=found))
    served = {"pool": "p", "backend": "b", "start_ms": 2500, "duration_ms": 40}
    failed = {"pool": "p", "backend": HOSTILE_MODEL, "start_ms": 1, "duration_ms": 2000}
    record["attempts"] = [failed | {"error": "no_reply", "detail": HOSTILE_FIELD}, served]
    main = console.open(world.gateway, f"request/{record['id']}")
    assert console.rows("Attempts") == [
        ["1", f"{HOSTILE_MODEL}, in pool p", "1 ms", "2 s", f"no reply {HOSTILE_FIELD}"],
        ["2", "b, in pool p", "2.5 s", "40 ms", "\N{EN DASH}"],
    ]
    assert main.locator("img, script").count() == 0

    record["attempts"] = [failed | {"error": "stalled"}]
    console.page.reload()
    assert [row[-1] for row in console.rows("Attempts")] == ["stalled"]

    record["attempts"] = [served]
    console.page.reload()
    expect(main).to_contain_text(record["id"])
    expect(main.get_by_role("table", name="Attempts")).to_have_count(0)


def test_what_would_happen_to_this_body(console: Console, world: World) -> None:
    def traces() -> list[object]:
        counts = re.findall(
            r"tokenweir_(?:requests|enrolments)_total.*", get(f"{world.gateway.admin}/metrics")
        )
        ran = [engine.generations() for engine in [world.sound, world.drifted]]
        return [counts, ran, len(world.gateway.entries("request"))]

    explain = console.explain
    before, main = traces(), console.open(world.gateway, "explain")
    expect(console.page.get_by_label("Body")).to_have_value(re.compile("qwen3"))
    explain(json.dumps(chat("qwen3", top_k=5, **{HOSTILE_FIELD: 1})), "x-user-id: 0")
    sound = main.locator("section", has_text=world.sound.url)
    arm = world.gateway.entries("request")[0]["experiments"]["cooler"]["arm"]
    for text in ["would be sent", f"cooler: arm {arm} (", '"Qwen/Qwen3-32B"']:
        expect(sound).to_contain_text(text)
    expect(sound.locator(".note.warn").first).to_contain_text(HOSTILE_FIELD)
    rows = console.rows("Parameters")
    assert ["top_k", "5", "30", "30", "forced by the model's rule", "sent"] in rows
    # Only a running backend can have told that.
    assert "probed" in [row[-1] for row in rows]

    explain(json.dumps(chat("qwen3", logit_bias={"1": 1})))
    expect(main).to_contain_text("refused with 400")
    expect(main).to_contain_text(world.refused["error"]["message"])
    explain("{")
    expect(main).to_contain_text("malformed_body")
    explain("{}", "no colon")
    expect(main).to_contain_text("Write header 1 like")
    assert traces() == before


def test_an_explained_body_is_the_one_that_the_engine_then_gets(console: Console, rig: Rig) -> None:
    engine = rig.engine()
    config = f"pools.p.backends = ['{engine.url}']\nkeys.team = {{ secrets = ['file:k'], force.top_p = 0.5 }}"
    gateway, _ = rig.gateway(config, {"k": "its-secret"})
    main, body = console.open(gateway, "explain"), chat("mock", stream=True, top_p=0.9)
    expect(console.page.get_by_label("As key")).to_have_value("team")
    console.page.get_by_label("Body").fill(json.dumps(body))
    console.press("Explain")
    expect(main).to_contain_text("forced by the key's rule")
    gateway.post(CHAT, body, {"x-api-key": "its-secret"})
    got = json.loads((engine.folder / "ran.jsonl").read_text().splitlines()[-1])["body"]
    assert main.locator("pre").text_content() == got
