"""The Experiments view and the overview, while an experiment changes under them."""

import re

from playwright.sync_api import expect

from console import Console
from gateway import Gateway, Json
from rig import CHAT, TARGET, Rig, Server, World, call, chat, reload


def experiment(engine: Server, arm: str = "cool", temperature: float = 0.2, more: str = "") -> str:
    return f"""
        pools.p.backends = ['{engine.url}']
        [experiments.e]
        unit = ["body:user"]
        arms.control.force.temperature = 0.9
        arms.{arm}.force.temperature = {temperature}
        {more}
    """


def send_users(gateway: Gateway, users: range) -> list[Json]:
    return [gateway.post(CHAT, chat("mock", user=str(user)))[1] for user in users]


def test_an_open_verdict_says_when_its_phase_ends(console: Console, rig: Rig) -> None:
    engine = rig.engine()
    gateway, _ = rig.gateway(experiment(engine))
    send_users(gateway, range(12))
    main = console.open(gateway, "experiments")
    expect(main.locator(".note.info h2")).to_contain_text("VALID")

    reload(gateway, experiment(engine, temperature=0.3))
    expect(main.locator(".note").first).to_contain_text("This phase has endedThis replica now runs phase")
    expect(main.locator(".note.info, .note.good")).to_have_count(0)
    console.page.screenshot(path=TARGET / "console/experiments-ended.png", full_page=True)

    reload(gateway, f"pools.p.backends = ['{engine.url}']")
    expect(main.locator(".note").first).to_contain_text("no longer runs the experiment")


def test_a_baseline_that_is_replaced_gives_way_to_a_verdict(console: Console, rig: Rig) -> None:
    engine = rig.engine()
    gateway, _ = rig.gateway(experiment(engine))
    send_users(gateway, range(12))
    main = console.open(gateway, "experiments")
    console.select("Baseline").select_option("cool")
    expect(main).to_contain_text("Results against cool")
    # Otherwise a refresh could judge the new phase before the button does.
    console.press("Pause")
    expect(console.page.get_by_role("alert")).to_contain_text("Paused")

    reload(gateway, experiment(engine, "cold", 0.1))
    send_users(gateway, range(12, 24))
    console.press("Judge again")
    expect(main).to_contain_text("This phase has no arm named cool, so the baseline is control")
    expect(main).to_contain_text("Results against control")
    expect(main).not_to_contain_text("This phase has ended")
    arms = console.select("Baseline").locator("option").all_text_contents()
    assert sorted(arms[1:]) == ["cold", "control"]


def test_a_link_keeps_the_phase_and_the_baseline(console: Console, rig: Rig) -> None:
    engine = rig.engine()
    gateway, _ = rig.gateway(experiment(engine))
    phase = send_users(gateway, range(12))[0]["experiments"]["e"]["phase"]
    reload(gateway, experiment(engine, temperature=0.3))
    send_users(gateway, range(12, 24))
    main, page = console.open(gateway, "experiments"), console.page
    console.select("Phase").select_option(phase)
    expect(main).to_contain_text("This phase has ended")
    console.select("Baseline").select_option("cool")
    address = f"#experiments/e?phase={phase}&baseline=cool"
    expect(main.get_by_role("link", name="Link to this phase")).to_have_attribute("href", address)
    assert page.url.endswith(address)

    page.reload()
    expect(main).to_contain_text("Results against cool")
    expect(main).to_contain_text(f"e, phase {phase}")
    page.go_back()
    expect(main).to_contain_text("Results against control")
    expect(console.select("Phase")).to_have_value(phase)


def test_a_guards_readings_and_its_stop_are_shown(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(experiment(rig.engine(), more="guard.liked = 'higher'"))
    main = console.open(gateway, "experiments")
    guards = main.get_by_role("table", name="Guards")
    expect(guards).to_contain_text("no interval yet")

    for number, record in enumerate(send_users(gateway, range(60))):
        score = (0.1 if record["experiments"]["e"]["arm"] == "cool" else 0.8) + number % 5 / 50
        gateway.post("/tokenweir/feedback", {"id": record["id"], "metric": "liked", "value": score})
    arms = main.get_by_role("table", name="Status of arms")
    expect(arms.get_by_role("row").filter(has_text="cool")).to_contain_text(
        re.compile("stopped.*liked is 0.1")
    )
    expect(guards).to_contain_text(re.compile(r"likedcool0\.1\d* over \d+ units0\.8.*-0\.\d+ to -0\.\d+"))
    expect(main.locator(".note h2")).to_contain_text(re.compile("HARM SHOWN|ARM STOPPED"))
    expect(main).to_contain_text("DELETE /api/experiments/e/arms/cool/stop")
    console.page.screenshot(path=TARGET / "console/experiments-stopped.png", full_page=True)

    call(f"{gateway.admin}/api/experiments/e/arms/cool/stop", method="DELETE")
    expect(arms).not_to_contain_text("stopped")


def test_the_overview_says_that_an_experiment_is_invalid(console: Console, rig: Rig) -> None:
    gateway, _ = rig.gateway(experiment(rig.engine()))

    def arm_of(user: int) -> str:
        question = {"path": CHAT, "body": f'{{"model": "mock", "user": "{user}"}}'}
        [plan] = call(f"{gateway.admin}/api/console/explain", question)["plans"]
        return plan["record"]["experiments"]["e"]["arm"]

    # One arm loses most of its users.
    for user in range(120):
        if user < 6 or arm_of(user) == "control":
            send_users(gateway, range(user, user + 1))
    main = console.open(gateway)
    expect(main.locator(".note.bad")).to_contain_text(
        re.compile("experiment e is invalid.*not split as planned")
    )
    expect(main.locator(".note.good")).to_have_count(0)
    assert gateway.findings() == set()
    console.page.screenshot(path=TARGET / "console/overview-invalid.png", full_page=True)
    main.get_by_role("link", name="See its report").click()
    expect(main.locator(".note.bad h2")).to_contain_text("INVALID")


def test_the_overview_names_an_experiment_without_requests(console: Console, world: World) -> None:
    doubts = console.open(world.gateway).locator(".note.plain")
    expect(doubts).to_contain_text(
        "No request has been enrolled in the running phase of the experiment idle."
    )
    expect(doubts).not_to_contain_text("cooler")
