"""The oracle itself: other tests trust `sampled` to say what ran."""

import json
from pathlib import Path

import openai
import pytest

from engine import Engine, running


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_the_sampler_shows_a_sent_value_and_a_model_default(
    name: str, request: pytest.FixtureRequest
) -> None:
    engine: Engine = request.getfixturevalue(name)
    engine.sampled()
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="unused", max_retries=0, timeout=120) as client:
        client.chat.completions.create(
            model=engine.model, messages=[{"role": "user", "content": "Hi"}], max_tokens=2, temperature=0.25
        )

    [entry] = engine.sampled()
    assert (entry["params"]["temperature"], entry["params"]["top_k"]) == (0.25, 20)
    assert engine.sampled() == []
    if engine.generation_config:
        assert json.loads(engine.generation_config.read_text())["top_k"] == 20


def test_an_engine_that_cannot_start_fails_with_its_log(tmp_path: Path) -> None:
    with (
        pytest.raises(pytest.fail.Exception, match="invalid argument: --no-such-flag"),
        running("llamacpp", tmp_path, ["--no-such-flag"]),
    ):
        pass
