"""What the console shows of measurements, before an honest engine and one whose sampler is at fault."""

import json

from playwright.sync_api import expect

from console import Console
from gateway import eventually, get
from rig import CHAT, HOSTILE_MODEL, TARGET, Rig, chat


def test_a_faulty_sampler_shows_in_its_backend_its_requests_and_its_experiment(
    console: Console, rig: Rig
) -> None:
    honest = rig.engine("--model", HOSTILE_MODEL)
    faulty = rig.engine("--model", HOSTILE_MODEL, "--ignore", "top_p")
    gateway, _ = rig.gateway(f"""
        pools.a = {{ backends = ["{honest.url}"], measure = true, measure_every = "1s" }}
        pools.b = {{ backends = ["{faulty.url}"], measure = true, measure_every = "1s" }}
        [models.chat]
        pool = "a"
        served_as = {json.dumps(HOSTILE_MODEL)}
        default = {{ temperature = 1.0, top_k = 0, min_p = 0, repetition_penalty = 1 }}
        [experiments.narrower]
        models = ["chat"]
        unit = ["header:x-user-id"]
        arms.control = {{ weight = 1, force = {{ top_p = 1.0 }} }}
        arms.narrow = {{ weight = 1, pool = "b", force = {{ top_p = 0.6 }} }}
    """)

    def verdicts(kind: str) -> list[set[str]]:
        backends = json.loads(get(f"{gateway.admin}/api/state"))["backends"]
        return [{line[kind]["verdict"] for line in one["measurements"] if kind in line} for one in backends]

    def send_requests() -> dict[str, dict]:
        records = [gateway.post(CHAT, chat("chat"), {"x-user-id": str(user)})[1] for user in range(20)]
        return {record["backend"]: record for record in records}

    send_requests()
    eventually(lambda: all(verdicts("weights")))
    eventually(lambda: "consistent" in verdicts("sampler")[0] and "differs" in verdicts("sampler")[1])
    record = send_requests()[faulty.url]

    def picture(name: str) -> None:
        console.page.screenshot(path=TARGET / f"console/{name}.png", full_page=True)

    console.open(gateway, "measurements")
    rows = console.rows("Measurements")
    assert rows[0][0] == f"b / {faulty.name}"
    assert {row[0] for row in rows if row[2] == "differs"} == {rows[0][0]}
    assert any(HOSTILE_MODEL in row[1] and "narrower: narrow" in row[1] and "top_p" in row[3] for row in rows)
    assert sum(row[1].startswith("weights") for row in rows) == 2
    picture("measurements")

    main = console.open(gateway, f"request/{record['id']}")
    assert ["before", "differs"] in [row[1:3] for row in console.rows("Nearest measurements")]
    for fact in "settings", "weights":
        expect(main.locator(".facts > div", has_text=f"id of its {fact}")).to_contain_text(record[fact])
    main.get_by_text("Its backend's settings").click()
    expect(main.get_by_text("context_length", exact=True)).to_be_visible()
    picture("request-measured")

    main = console.open(gateway, "experiments")
    expect(main.locator(".note.bad")).to_contain_text("The sampler of narrow")
    expect(main).to_contain_text(f"Sampler of control, last on {honest.url}")
    picture("experiments-measured")

    console.page.set_viewport_size({"width": 360, "height": 800})
    console.open(gateway, "measurements")
    assert console.rows("Measurements")
    assert console.page.evaluate("document.documentElement.scrollWidth") <= 360
