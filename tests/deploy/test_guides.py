"""Each guide's commands, run in order before mock engines, lead to the result that it promises.

`reader.py` says how they are run. Between sections, a test does what the guide leaves to its reader or to a
cluster, such as restarting an engine.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from http.client import HTTPResponse
from pathlib import Path
from urllib.error import HTTPError

import pytest

from cluster import Cluster
from gateway import Json, eventually, get
from pod import Pod
from programs import ROOT, output, tool
from reader import ADMIN, CLIENTS, MODEL, Reader
from servers import free_ports, mock, reply, valkey

GUIDES = ROOT / "docs/guides"


@pytest.fixture
def reader(request: pytest.FixtureRequest, tokenweir: Path, tmp_path: Path) -> Iterator[Reader]:
    """Of the guide that the test is named after. A test that passes must have dealt with every block."""
    name = request.node.name.removeprefix("test_").replace("_", "-")
    failed_before = request.session.testsfailed
    with contextlib.ExitStack() as stack:
        reader = Reader(GUIDES / f"{name}.md", tokenweir, tmp_path, stack)
        yield reader
        if request.session.testsfailed == failed_before:
            reader.assert_finished()


def effective(record: Json, param: str) -> tuple[object, str]:
    return record["params"][param]["effective"], record["params"][param]["source"]


def chat(reader: Reader, prompt: str, **fields: object) -> HTTPResponse | HTTPError:
    body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], **fields}
    url = f"http://{reader.addresses[CLIENTS]}/v1/chat/completions"
    return reply(url, {"content-type": "application/json"}, json.dumps(body).encode())


def backend_state(reader: Reader, host: str) -> Json:
    backends = json.loads(get(f"http://{reader.addresses[ADMIN]}/api/state"))["backends"]
    [state] = [each for each in backends if reader.host(each) == host]
    return dict(state)


def test_every_guide_has_a_test() -> None:
    names = [page.stem for page in GUIDES.glob("*.md")]
    assert names and not [name for name in names if f"test_{name.replace('-', '_')}" not in globals()]


def test_first_gateway(reader: Reader) -> None:
    reader.engine("gpu-1")
    reader.engine("gpu-2")
    reader.follow(until="Read the record")
    [record] = reader.logged("request", 1)
    reader.follow()

    assert effective(record, "temperature") == (1.0, "model")
    assert effective(record, "max_tokens") == (1024, "model")
    assert [warning["field"] for warning in record["warnings"]] == ["topP"]
    ran = reader.sampled(record)
    assert (ran["temperature"], ran["top_p"]) == (1.0, record["params"]["top_p"]["effective"])
    assert reader.logged("stop")


def test_teams(reader: Reader) -> None:
    reader.engine("gpu-1")
    reader.engine("gpu-2")
    reader.follow(until="Bill the teams")
    records = reader.logged("request", 8)
    bill = reader.follow()

    assert [(each.get("key"), each["status"]) for each in records] == [
        *[("search", 200)] * 2,
        *[("research", 200)] * 2,
        *[("research", 429)] * 2,
        ("search", 200),
        (None, 401),
    ]
    assert [each["usage"]["cached_tokens"] > 0 for each in records[:3]] == [False, True, False]
    assert [reader.sampled(each)["temperature"] for each in records[1:3]] == [0.2, 0.6]
    assert re.findall(r"(?m)^(search|research) +(\d+) ", bill) == [("research", "2"), ("search", "3")]


def test_experiment(reader: Reader, tokenweir: Path) -> None:
    reader.engine("gpu-1")
    reader.engine("gpu-2")
    reader.follow(until="Read the report")
    reader.logged("feedback", 400)
    reader.follow()

    report = json.loads(output(tokenweir, "report", "cooler", "--dir", "audit", "--json", cwd=reader.folder))
    assert report["validity"]["verdict"] == "valid" and not report["harms"]
    [thumbs_up] = [metric for metric in report["metrics"] if metric["name"] == "thumbs_up"]
    assert [arm["difference"]["finding"] for arm in thumbs_up["arms"] if arm["arm"] == "cool"] == ["higher"]
    shipped = reader.logged("request")[-1]
    assert "experiments" not in shipped and effective(shipped, "temperature") == (0.2, "model")
    assert reader.sampled(shipped)["temperature"] == 0.2


def test_new_checkpoint(reader: Reader) -> None:
    reader.engine("gpu-1")
    reader.engine("gpu-2", "--weights", "1")
    reader.follow(until="Compare the two")
    mirrored = reader.logged("request", 80)
    reader.follow(until="Check what runs")
    moved = reader.logged("request", 81)[-1]
    reader.follow()

    originals = [each for each in mirrored if "mirror" not in each]
    copies = [each for each in mirrored if "pair" in each.get("mirror", {})]
    assert {reader.host(each) for each in originals} == {"gpu-1"}
    assert {reader.host(each) for each in copies} == {"gpu-2"}
    assert (moved["request_id"], reader.host(moved)) == ("question-41", "gpu-2")
    assert moved["weights"] == copies[-1]["weights"] != originals[-1]["weights"]
    assert len(reader.logged("request")) == 81, "the mirror is still copying"


def test_proving_what_ran(reader: Reader) -> None:
    reader.engine("gpu-1")
    printed = reader.follow(until="Write the statement")
    assert printed.endswith("exit status 1\n")
    assert not (reader.folder / "audit/audit.key").exists()
    records = reader.logged("request")
    assert [effective(each, "temperature") for each in records] == [(0.7, "key")] * 3
    assert [reader.sampled(each)["temperature"] for each in records] == [0.7] * 3

    statement = reader.follow()
    assert all(word in statement for word in ["evals", "temperature", "0.7"]), statement


def test_maintenance(reader: Reader) -> None:
    first = reader.engine("gpu-1", "--token-ms", "10")
    reader.engine("gpu-2", "--token-ms", "10")
    reader.follow(until="Drain a backend")

    with contextlib.ExitStack() as opened:
        streams: list[HTTPResponse | HTTPError] = []
        while not backend_state(reader, "gpu-1")["in_flight"]:
            stream = chat(reader, f"Story {len(streams)}", stream=True, max_tokens=100, ignore_eos=True)
            streams.append(opened.enter_context(stream))
            assert stream.status == 200 and len(streams) < 50
        reader.follow(until="Restart the engine")
        drained = backend_state(reader, "gpu-1")
        assert drained["draining"] and drained["in_flight"] == 0
        first.kill()
        assert all(stream.read().endswith(b"data: [DONE]\n\n") for stream in streams)

    eventually(lambda: not backend_state(reader, "gpu-1")["up"])
    reader.engine("gpu-1")
    reader.follow(until="End the drain")
    for number in range(8):
        chat(reader, f"Question {number}", max_tokens=1).read()
    assert {reader.host(each) for each in reader.logged("request", len(streams) + 8)[-8:]} == {"gpu-2"}

    reader.follow(until="Restart the gateway")
    back = backend_state(reader, "gpu-1")
    assert back["up"] and not back["draining"] and not back["excluded"]
    with chat(reader, "After the reloads") as answer:
        assert "max_tokens=2048;" in answer.headers["x-tokenweir-params"]
        answer.read()
    assert ["error" in each for each in reader.logged("reload", 2)] == [False, True]
    assert {each["outcome"] for each in reader.logged("request")} == {"ok"}
    reader.follow()


def test_disaggregation(reader: Reader) -> None:
    reader.engine("gpu-1", "--role", "prefill")
    reader.engine("gpu-2", "--role", "decode")
    reader.follow(until="See where each part ran")
    long, short = reader.logged("request", 2)
    reader.follow()

    assert (reader.host(long["prefill"]), reader.host(long), long["outcome"]) == ("gpu-1", "gpu-2", "ok")
    assert (short["prefill"]["skipped"], reader.host(short), short["outcome"]) == ("short", "gpu-2", "ok")


def test_kubernetes(reader: Reader, tokenweir: Path, cluster: Cluster, tmp_path: Path) -> None:
    (reader.folder / "deploy").symlink_to(ROOT / "deploy")
    for name in ["helm", "kubectl"]:
        (reader.bin / name).symlink_to(tool(name))
    reader.type(f"export KUBECONFIG='{cluster.admin}'\n")
    namespace, [port] = cluster.namespace("llm"), free_ports(1)
    pods = {"vllm-0": "127.0.0.2", "vllm-1": "127.0.0.3"}
    for address in pods.values():
        reader.stack.enter_context(mock(tokenweir, tmp_path, "--model", MODEL, listen=f"{address}:{port}"))
    # As in `test_discovery.py`, only a slice of this type takes loopback addresses.
    endpoint_slice = {
        "metadata": {"name": "vllm", "labels": {"kubernetes.io/service-name": "vllm"}},
        "addressType": "FQDN",
        "ports": [{"name": "http", "port": port}],
        "endpoints": [{"addresses": [pods[pod]], "targetRef": {"kind": "Pod", "name": pod}} for pod in pods],
    }
    cluster.api("POST", f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices", endpoint_slice)
    reader.stand_in("valkey:6379", reader.stack.enter_context(valkey(tmp_path)).url)

    installed = reader.follow(until="Reach the gateway")
    assert "warning" not in installed.lower(), installed
    # These two need a kubelet, and the guide says that they are untested.
    reader.pass_over(
        "kubectl -n llm rollout status deployment/tokenweir\n"
        "kubectl -n llm port-forward deployment/tokenweir 8080 8081 &\n"
    )
    pod = Pod(cluster, namespace, tmp_path)
    with pod.running(tokenweir) as gateway:
        reader.stand_in(CLIENTS, gateway.url)
        reader.stand_in(ADMIN, gateway.admin)
        eventually(lambda: gateway.up() == pods.keys())
        assert "max_tokens=1024;" in reader.follow(until="See the change")
        assert cluster.get(namespace, "deployment", "tokenweir")["metadata"]["generation"] == 1
        pod.sync()
        assert "max_tokens=2048;" in reader.follow()
        assert not gateway.findings()
        # A polite stop would wait out the chart's ten seconds of notice.
        gateway.kill()


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("```sh\nfalse\ntrue\n```", "status 1 from: false"),
        ("```sh\nno-such-program | cat\n```", "status 127"),
        ('```sh\necho "$(false)"\n```', "status 1 from: false"),
        ("```sh\nexit\n```", "it ended the shell"),
        ("```sh\necho gpu-9:8000\n```", "nothing stands in for gpu-9:8000"),
        ("```console\n$ true\n```", "only `sh` blocks are run"),
        ("```sh\necho a 1; echo b\n```\n```text\na 2\nc\n```", "the output lacks 'c'"),
        ("# Later\n```sh\ntrue\n```", "this block was never run"),
    ],
)
def test_a_faulty_guide_fails(tokenweir: Path, tmp_path: Path, page: str, message: str) -> None:
    (tmp_path / "guide.md").write_text(page)
    with contextlib.ExitStack() as stack, pytest.raises(pytest.fail.Exception, match=message):
        reader = Reader(tmp_path / "guide.md", tokenweir, tmp_path, stack)
        reader.follow(until="Later" if "Later" in page else None)
        reader.assert_finished()
