"""The Requests view: the list of recent requests, and the search by id."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from checks import check_ids
from console import Console
from gateway import Json
from rig import CHAT, HOSTILE_MODEL, TOKENWEIR, Rig, World, call, chat


def expect_listed(console: Console, records: list[Json]) -> None:
    """The list has just these requests, the newest first."""
    newest = sorted(records, key=lambda record: (record["time"], record["id"]), reverse=True)
    links = console.page.get_by_role("table", name="Recent requests").get_by_role("link")
    expect(links).to_have_count(len(records))
    addresses = links.evaluate_all("links => links.map(link => link.hash)")
    assert addresses == [f"#request/{record['id']}" for record in newest]


def test_recent_requests_are_listed_and_filtered_without_an_id(console: Console, world: World) -> None:
    records = sorted(world.gateway.entries("request"), key=lambda record: (record["time"], record["id"]))
    main = console.open(world.gateway, "request")
    expect_listed(console, records[-100:])
    expect(main).to_contain_text("These are the newest 100.")

    console.select("Model").select_option(HOSTILE_MODEL)
    expect_listed(console, [record for record in records if record.get("model") == HOSTILE_MODEL])
    assert {(row[2], row[5]) for row in console.rows("Recent requests")} == {(HOSTILE_MODEL, world.odd.name)}
    console.select("Outcome").select_option("refused")
    expect(main).to_contain_text("No request that was searched passes these filters")
    console.select("Model").select_option("any")
    expect_listed(console, [world.refused])

    main.get_by_role("table").get_by_role("link").click()
    expect(main).to_contain_text(world.refused["error"]["message"])
    console.page.go_back()
    expect(console.select("Outcome")).to_have_value("refused")
    expect_listed(console, [world.refused])

    console.select("Outcome").select_option("any")
    console.select("Arm").select_option("cooler=cool")
    cool = [r for r in records if r.get("experiments", {}).get("cooler", {}).get("arm") == "cool"]
    expect_listed(console, cool)
    console.select("Backend").select_option(world.sound.url)
    expect_listed(console, [record for record in cool if record["backend"] == world.sound.url])

    console.open(world.gateway, "request?surface=feedback")
    expect_listed(console, [record for record in records if record["surface"] == "feedback"])


def test_the_list_reaches_back_across_a_restart_and_survives_damage(console: Console, rig: Rig) -> None:
    keys = "keys.a.secrets = ['file:a']\nkeys.b.secrets = ['file:b']"
    config = f"pools.p.backends = ['{rig.engine().url}']\n{keys}"
    gateway, server = rig.gateway(config, {name: f"secret-{name}" for name in "ab"})

    def send() -> list[Json]:
        return [gateway.post(CHAT, chat("mock"), {"x-api-key": f"secret-{key}"})[1] for key in "ab"]

    records = send()
    gateway, _ = rig.restart(gateway, server)
    records += send()
    main = console.open(gateway, "request")
    expect_listed(console, records)
    console.select("Key").select_option("b")
    expect_listed(console, records[1::2])

    records += send()
    (gateway.audit / f"{'0' * 26}-00000001.jsonl.zst").write_text("not compressed")
    console.press("Read again")
    expect_listed(console, records[1::2])
    expect(main.locator(".note.warn")).to_contain_text("requests may be missing")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_id_that_a_client_sees_finds_its_request(console: Console, rig: Rig, engine: str) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine('--engine', engine).url}']")
    check_ids(console, gateway, "mock")


def test_of_many_requests_with_one_id_the_newest_are_shown(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']")
    records = [gateway.post(CHAT, chat("mock"), {"x-request-id": "shared"})[1] for _ in range(25)]
    newest = [record["id"] for record in records[5:]]
    # More older ones than a search keeps in memory.
    older = [records[0] | {"id": f"{n:026}", "time": "2020-01-01T00:00:00.000Z"} for n in range(1001)]
    (gateway.audit / "0.jsonl").write_text("".join(json.dumps(record) + "\n" for record in older))

    main = console.open(gateway, "request/shared")
    expect(main.get_by_role("heading", level=2)).to_contain_text(newest[::-1])
    expect(main.get_by_role("heading", level=2)).to_have_count(20)
    expect(main).to_contain_text("More than 20 requests have this id")

    command = [TOKENWEIR, "audit", "show", "--json", "--dir", gateway.audit, "shared"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = [json.loads(line) for line in shown.stdout.splitlines()]
    assert [line["id"] for line in lines if line["type"] == "request"] == newest
    assert "these are the newest" in shown.stderr


def test_reading_a_response_many_times_does_not_hide_who_made_it(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine('--engine', 'sglang').url}']")
    text, record = gateway.post("/v1/responses", {"model": "mock", "input": "Hi", "store": True})
    response_id = json.loads(text)["id"]
    for _ in range(25):
        call(f"{gateway.url}/v1/responses/{response_id}", method="GET")
    main = console.open(gateway, f"request/{response_id}")
    expect(main).to_contain_text("More than 20 requests have this id")
    expect(main.get_by_role("heading", level=2).last).to_contain_text(record["id"])


def test_back_returns_to_each_id(console: Console, world: World) -> None:
    main = console.open(world.gateway, "request")
    for record in [world.hostile, world.refused]:
        console.find(record["id"])
        expect(main.get_by_role("heading", level=2)).to_contain_text(record["id"])
    console.page.go_back()
    expect(main.get_by_role("heading", level=2)).to_contain_text(world.hostile["id"])
    console.page.go_back()
    expect(main.get_by_role("table", name="Recent requests")).to_be_visible()


def test_a_digest_is_explained_where_it_is_shown(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']")
    _, record = gateway.post(CHAT, chat("mock", stop=["private", "words"]))
    digest = record["params"]["stop"]["effective"]["digest"]
    for view in ["parameters", f"request/{record['id']}"]:
        main = console.open(gateway, view)
        expect(main).to_contain_text("a digest, which is the same for equal values")
        expect(main).to_contain_text(f"2 items, digest {digest[:8]}")
        expect(main).not_to_contain_text("private")
