"""What holds in every view: the token, the policy, empty and error states, themes, keyboard and width."""

import re
import urllib.error
import urllib.request
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import Browser, expect

from console import Console, console_in
from engine import stop
from rig import CHAT, TARGET, Rig, World, chat

LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 360)}


def test_it_asks_for_the_token_and_shows_nothing_without_it(console: Console, rig: Rig) -> None:
    engine = rig.engine()
    config = f"admin_token = 'file:token'\npools.p.backends = ['{engine.url}']"
    gateway, _ = rig.gateway(config, {"token": "sésame"})
    main, page = console.open(gateway, "load"), console.page
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(main).to_contain_text("did not accept that token")
    assert engine.name not in page.content()
    page.get_by_label("Admin token").fill("sésame")
    console.press("Open")
    expect(main).to_contain_text(engine.name)
    page.reload()
    expect(main).to_contain_text(engine.name)
    assert "same" not in page.evaluate("JSON.stringify(localStorage) + document.cookie + location.href")


@pytest.mark.parametrize(
    ("path", "headers", "body", "status"),
    [
        ("/", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"}, None, 403),
        ("/api/requests/x", {"host": "page.test"}, None, 403),
        ("/api/console/explain", {"origin": "https://page.test"}, b"{}", 403),
        ("/api/console/explain", {}, b"{}", 400),
        ("/api/console/explain", {}, b" " * (2**20 + 1), 413),
        ("/api/console/history?seconds=86401", {}, None, 400),
        ("/api/console/report?experiment=none", {}, None, 404),
        ("/api/console/requests?colour=red", {}, None, 400),
        ("/console/../page.rs", {}, None, 404),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_other_pages_and_bad_questions_are_refused(
    world: World, path: str, headers: dict[str, str], body: bytes | None, status: int
) -> None:
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(urllib.request.Request(world.gateway.admin + path, body, headers), timeout=60)
    assert refused.value.code == status


def test_the_policy_lets_no_text_become_markup(console: Console, world: World) -> None:
    console.open(world.gateway)
    with console.page.expect_console_message() as said, pytest.raises(Exception, match="TrustedHTML"):
        console.page.evaluate("document.body.innerHTML = '<b>text</b>'")
    assert "TrustedHTML" in said.value.text
    console.faults.clear()


def test_empty_views_and_a_lost_gateway_say_what_to_do(console: Console, rig: Rig) -> None:
    gateway, server = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']")
    for view, advice in {
        "parameters": "Send one, or see what a body would run with",
        "measurements": "unless its pool has measure = false",
        "cache": "Send requests, or choose a longer window",
        "experiments": "Add an [experiments.NAME] table",
        "request": "A request is listed once it has ended",
        "load": "Point a client at the gateway",
    }.items():
        expect(console.open(gateway, view).get_by_text(advice).first).to_be_visible()
    stop(server.process)
    expect(console.page.get_by_role("alert")).to_contain_text("does not answer; check that it runs")
    expect(console.page.get_by_role("alert")).to_contain_text("What is shown is from")


@pytest.mark.parametrize("view", ["request", "request/theirs", "explain"])
def test_an_error_goes_once_the_gateway_is_back(console: Console, rig: Rig, view: str) -> None:
    gateway, server = rig.gateway(f"pools.p.backends = ['{rig.engine().url}']")
    gateway.post(CHAT, chat("mock"), {"x-request-id": "theirs"})
    main = console.open(gateway, view)
    expect(console.page.get_by_role("banner")).to_contain_text("one replica only")
    stop(server.process)
    main.locator("button[type=submit]").last.click()
    expect(main).to_contain_text("does not answer")
    rig.restart(gateway, server)
    expect(main.get_by_role("table")).to_be_visible()
    expect(console.page.locator("body")).not_to_contain_text("does not answer")


def test_times_name_their_zone_and_any_day_but_today(browser: Browser, world: World) -> None:
    arrived = datetime.fromisoformat(world.hostile["time"])
    in_tokyo = arrived + timedelta(hours=9)
    with console_in(browser, "Asia/Tokyo") as console:
        console.page.clock.set_fixed_time(arrived + timedelta(days=2))
        for view in ["parameters", "request", f"request/{world.hostile['id']}"]:
            expect(console.open(world.gateway, view)).to_contain_text(f"{in_tokyo:%Y, %H:%M:%S} GMT+9")
        console.open(world.gateway, "load")
        expect(console.plot("Waiting in the queue")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d GMT\+9"))


def test_a_long_legend_wraps_on_a_phone(console: Console, rig: Rig) -> None:
    pools = [f"pools.{'a_long_name_' * 5}{number}.backends = ['{rig.engine().url}']" for number in range(2)]
    gateway, _ = rig.gateway("\n".join([*pools, f"models.mock.pool = '{'a_long_name_' * 5}0'"]))
    gateway.post(CHAT, chat("mock"))
    console.page.set_viewport_size({"width": 360, "height": 800})
    console.open(gateway, "load")
    plot = console.plot("In flight, by backend")
    expect(plot.locator(".u-value")).to_have_count(3)
    console.page.screenshot(path=TARGET / "console/legend-narrow.png", full_page=True)
    edge = plot.evaluate("plot => plot.getBoundingClientRect().right")
    cells = plot.locator("th, td").evaluate_all("all => all.map(cell => cell.getBoundingClientRect().right)")
    assert max(cells) <= edge


def test_the_keyboard_reaches_a_request_and_a_refresh_keeps_the_focus(console: Console, world: World) -> None:
    main, page = console.open(world.gateway), console.page

    def tab_to(text: str) -> None:
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == text:
                return
        pytest.fail(f"Tab never reached {text}")

    tab_to("Parameters")
    page.keyboard.press("Enter")
    link = main.get_by_role("link", name="the latest")
    expect(link).to_be_visible()
    tab_to("the latest")
    with page.expect_request_finished(lambda request: "console/parameters" in request.url):
        pass
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    expect(main).to_contain_text(world.refused["id"])


def test_a_chosen_theme_beats_the_systems_and_is_kept(console: Console, world: World) -> None:
    page, header = console.page, console.page.get_by_role("banner")
    page.emulate_media(color_scheme="dark")
    console.open(world.gateway)
    expect(header).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_label("Theme").select_option("Light")
    page.reload()
    expect(header).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.parametrize("look", LOOKS)
def test_every_view_fits_its_screen(console: Console, world: World, look: str) -> None:
    (scheme, width), page = LOOKS[look], console.page
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    views = {view: view for view in ["overview", "parameters", "cache", "load", "experiments", "explain"]}
    for view, address in (views | {"recent": "request", "request": f"request/{world.hostile['id']}"}).items():
        main = console.open(world.gateway, address)
        expect(page.locator("nav [aria-current]")).to_have_attribute("href", f"#{address.split('/')[0]}")
        if view == "request":
            expect(main).to_contain_text("As the log has it")
        if view == "experiments":
            expect(main).to_contain_text("Results against")
        if view == "explain":
            expect(page.get_by_label("Body")).not_to_be_empty()
            console.press("Explain")
        expect(main.locator(".scroll").first).to_be_visible()
        page.screenshot(path=TARGET / f"console/{view}-{look}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
