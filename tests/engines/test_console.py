"""The console's checks of drift, cached tokens and ids, in Chromium, with real vLLM behind the gateway."""

from playwright.sync_api import expect

from checks import cache_tokens, check_cached_tokens, check_drift, check_ids
from console import chromium, console_in, percent
from gateway import gateway


def test_the_console_shows_what_vllm_did(tokenweir, vllm):
    pool = "check_every = '1s'\nexpect.defaults = { temperature = 0.3 }"
    with gateway(tokenweir, [vllm], pool) as weir, chromium() as browser, console_in(browser) as console:
        check_drift(console, weir, vllm.url, "temperature is meant to be 0.3 and runs as 0.6")

        messages = [{"role": "user", "content": "The console counts these tokens. " * 25}]
        for _ in range(2):
            weir.post("/v1/chat/completions", {"model": vllm.model, "messages": messages, "max_tokens": 2})
        check_cached_tokens(console, weir, [vllm.url])
        hits, _, prompt = cache_tokens(weir)
        expect(console.tile("Engines' own ratio")).to_have_text(percent(hits, prompt))

        check_ids(console, weir, vllm.model)
    vllm.sampled()
