"""What holds in every view: the token, the policy, empty and error states, themes, keyboard and width."""

import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from console import Console
from engine import stop
from rig import TARGET, Rig, World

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
        "parameters": "Send one, choose a longer window",
        "measurements": "unless its pool has measure = false",
        "cache": "Send requests, or choose a longer window",
        "experiments": "Add an [experiments.NAME] table",
        "request": "Paste an id",
        "load": "Point a client at the gateway",
    }.items():
        expect(console.open(gateway, view).get_by_text(advice).first).to_be_visible()
    stop(server.process)
    expect(console.page.get_by_role("alert")).to_contain_text("does not answer; check that it runs")
    expect(console.page.get_by_role("alert")).to_contain_text("What is shown is from")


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
    for view in ["overview", "parameters", "cache", "load", "experiments", "request", "explain"]:
        main = console.open(world.gateway, f"{view}/{world.hostile['id']}" if view == "request" else view)
        expect(page.locator("nav [aria-current]")).to_have_attribute("href", f"#{view}")
        if view == "explain":
            expect(page.get_by_label("Body")).not_to_be_empty()
            console.press("Explain")
        expect(main.locator(".scroll").first).to_be_visible()
        page.screenshot(path=TARGET / f"console/{view}-{look}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
