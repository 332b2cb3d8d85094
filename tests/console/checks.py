"""The checks that run before mock engines here, and before real vLLM in tests/engines."""

import json
import re

from playwright.sync_api import expect

from console import Console, percent
from gateway import Gateway, get


def check_drift(console: Console, gateway: Gateway, backend: str, message: str) -> None:
    """The overview shows this drift of the backend at this URL, and every other finding."""
    main = console.open(gateway)
    drift = main.get_by_role("article").filter(has_text=message)
    expect(drift).to_contain_text(backend.removeprefix("http://"))
    findings = json.loads(get(f"{gateway.admin}/api/findings"))
    for finding in findings:
        expect(main).to_contain_text(finding["message"])
    expect(console.tile("Findings")).to_have_text(str(len(findings)))
    expect(console.page).to_have_title(f"({len(findings)}) Overview · tokenweir")
    expect(main.locator(".note.good")).to_have_count(0)


def cache_tokens(gateway: Gateway, backend: str = "") -> tuple[int, int, int]:
    """The cached, predicted and prompt tokens in the log."""
    own = [r for r in gateway.entries("request") if "usage" in r and backend in ("", r["backend"])]
    return (
        sum(r["usage"].get("cached_tokens", 0) for r in own),
        sum(r["route"]["predicted_cached_tokens"] for r in own),
        sum(r["usage"]["prompt_tokens"] for r in own),
    )


def check_cached_tokens(console: Console, gateway: Gateway, backends: list[str]) -> None:
    """The Cache view has the log's tokens, in all and for each of the backends at these URLs."""
    console.open(gateway, "cache")
    hits, _, prompt = cache_tokens(gateway)
    assert 0 < hits < prompt, (hits, prompt)
    expect(console.tile("Hit ratio")).to_have_text(percent(hits, prompt))
    rows = {row[0].split(" / ")[-1]: row for row in console.rows("Hit ratio by backend")}
    for url in backends:
        name = url.removeprefix("http://")
        (hits, predicted, prompt), row = cache_tokens(gateway, url), rows[name]
        assert row[4:6] == [f"{hits:,}", f"{prompt:,}"], row
        assert not prompt or row[1:3] == [percent(hits, prompt), percent(predicted, prompt)], row
        expect(console.plot("Reported, by backend")).to_contain_text(name)
    expect(console.plot("Hit ratio, reported and predicted").locator("canvas")).to_be_visible()


def check_ids(console: Console, gateway: Gateway, model: str) -> None:
    """Every id that a client sees leads to its request: ours, its own, and the one in the reply's body."""
    chat = {"model": model, "messages": [{"role": "user", "content": "Name a lake."}], "max_tokens": 2}
    main = console.open(gateway, "request")
    for path, body, own_id in [
        ("/v1/chat/completions", chat, None),
        ("/v1/chat/completions", chat | {"stream": True}, "theirs-1"),
        ("/v1/responses", {"model": model, "input": "Name a lake.", "max_output_tokens": 2}, "theirs-2"),
    ]:
        text, record = gateway.post(path, body, {"x-request-id": own_id} if own_id else {})
        assert record["outcome"] == "ok", text
        in_body = re.findall(r'"id": ?"([^"]+)"', text)[0]
        for request_id in filter(None, [in_body, own_id, record["id"]]):
            with console.page.expect_response(f"**/api/requests/{request_id}") as found:
                console.find(request_id)
            assert found.value.ok, request_id
            expect(main.get_by_role("heading", level=2)).to_have_text([f"{record['id']} ok, 200"])
