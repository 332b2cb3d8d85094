"""The Keys view, checked against the log."""

from playwright.sync_api import expect

from console import Console
from rig import CHAT, Rig, World, chat


def test_what_does_each_key_use_and_how_near_is_it_to_its_limits(console: Console, rig: Rig) -> None:
    config = f"""
        pools.p.backends = ["{rig.engine().url}"]
        keys.search = {{ secrets = ["file:a"], priority = 2, concurrency = 8, tokens = "5000/day" }}
        keys.constructor = {{ secrets = ["file:b"], weight = 3, rate = "1/h" }}
        keys.idle = {{ secrets = ["file:c"] }}
    """
    gateway, _ = rig.gateway(config, {name: f"secret-{name}" for name in "abc"})
    used = [
        gateway.post(CHAT, chat("mock"), {"x-api-key": f"secret-{key}"})[1].get("usage") for key in "aabb"
    ]
    gateway.post(CHAT, chat("mock"), {"x-api-key": "wrong"})
    each = used[0]["prompt_tokens"]

    main = console.open(gateway, "keys")
    assert [[cell.strip() for cell in row[:7]] for row in console.rows("Use by key")] == [
        ["search", "2", "2 ok", str(2 * each), str(used[1]["cached_tokens"]), "8", "0"],
        ["constructor", "2", "1 ok 1 shed", str(each), "0", "4", "0"],
        ["(no valid key)", "1", "1 refused", "0", "0", "0", "0"],
        ["idle", "0", "\N{EN DASH}", "0", "0", "0", "0"],
    ]
    expect(console.tile("Active keys")).to_have_text("2 of 3")
    search, constructor, _ = console.rows("Limits by key")
    assert search[:5] == ["search", "2", "1", "0 of 8", "0"]
    assert search[6].startswith(f"{2 * each + 8} of 5,000/day")
    assert constructor[2] == "3" and constructor[5].startswith("1/h")

    console.page.set_viewport_size({"width": 360, "height": 800})
    console.page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    console.page.get_by_label("Filter by name").fill("IDL")
    expect(main.get_by_role("table", name="Use by key").locator("tbody tr")).to_have_count(1)


def test_without_keys_the_view_says_how_to_get_some(console: Console, world: World) -> None:
    expect(console.open(world.gateway, "keys")).to_contain_text("Add a [keys.NAME] table")
