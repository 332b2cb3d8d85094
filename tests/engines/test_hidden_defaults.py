"""The defaults that SGLang hides, recovered from its logprobs and held against what its scheduler runs."""

import dataclasses
import json
import subprocess

import pytest

from dropping_proxy import dropping
from gateway import eventually, gateway, get

ASK = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": {"messages": ASK, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
}
RECOVERED = {"temperature": 0.6, "repetition_penalty": 1.05}


def chat_defaults(weir):
    [backend] = json.loads(get(f"{weir.admin}/api/state"))["backends"]
    return backend["defaults"]["/v1/chat/completions"]


def test_records_state_the_recovered_defaults_that_run(tokenweir, sglang):
    with gateway(tokenweir, [sglang], "measure = true\ncheck_every = '200ms'") as weir:
        eventually(lambda: RECOVERED.keys() <= chat_defaults(weir).keys())
        assert not {"top_p", "top_k", "min_p"} & chat_defaults(weir).keys()
        for param, value in RECOVERED.items():
            assert chat_defaults(weir)[param] == {"value": value, "evidence": "probed"}
        for path, body in ROUTES.items():
            sglang.sampled()
            _, record = weir.post(path, body | {"model": sglang.model, "top_p": 0.4375})
            [ran] = [entry["params"] for entry in sglang.sampled() if entry["params"]["top_p"] == 0.4375]
            for param in RECOVERED:
                assert record["params"][param]["effective"] == pytest.approx(ran[param]), (path, param)
        assert "bypass" not in weir.findings()
    sglang.sampled()


def test_a_hop_that_drops_the_values_leaves_them_unknown(tokenweir, sglang):
    with (
        dropping(sglang.url, *RECOVERED) as hop,
        gateway(tokenweir, [dataclasses.replace(sglang, url=hop.url)], "measure = true") as weir,
    ):
        assert not RECOVERED.keys() & chat_defaults(weir).keys()
    sglang.sampled()


def test_init_expects_the_recovered_defaults(tokenweir, sglang, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_MEASURE", "true")
    subprocess.run([tokenweir, "init", "--backend", sglang.url], cwd=tmp_path, check=True, timeout=300)
    written = (tmp_path / "gateway.toml").read_text().splitlines()
    for param, value in RECOVERED.items():
        assert f"defaults.{param} = {value}" in written
    sglang.sampled()
