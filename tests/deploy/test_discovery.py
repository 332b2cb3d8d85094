"""Backends follow the EndpointSlices of a real API server, under the chart's ServiceAccount and Role.

The API server refuses loopback addresses in a slice of type IPv4. These have the type FQDN, which takes
any dotted name, and names such as `127.0.0.2`, which resolve to themselves without a name server.
"""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from chart import NAME, POOL, install
from engine import free_port
from gateway import eventually
from pod import Pod
from programs import output, succeeded
from servers import mock

READY = {"ready": True, "serving": True, "terminating": False}
STARTING = {"ready": False, "serving": False, "terminating": False}
TERMINATING = {"ready": False, "serving": True, "terminating": True}
PODS = {"a": "127.0.0.2", "b": "127.0.0.3", "c": "127.0.0.4"}
PROMPTS = itertools.count()


class Service:
    """A mock engine for each of `PODS`, and the slices that publish them."""

    def __init__(self, cluster, namespace, port, folder):
        self.cluster, self.namespace, self.port, self.folder = cluster, namespace, port, folder
        self.engines = {}
        self.slices = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"

    def publish(self, slice_name="vllm-1", service="vllm", **conditions):
        endpoints = [
            {"addresses": [PODS[pod]], "conditions": state, "targetRef": {"kind": "Pod", "name": pod}}
            for pod, state in conditions.items()
        ]
        body = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": slice_name, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "FQDN",
            "ports": [{"name": "http", "port": self.port}],
            "endpoints": endpoints,
        }
        self.cluster.api("PATCH", f"{self.slices}/{slice_name}", body)

    def served(self, pod):
        """How many generations that engine has begun."""
        log = self.folder / f"{pod}.jsonl"
        return len(log.read_text().splitlines()) if log.exists() else 0


@pytest.fixture
def service(tokenweir, cluster, namespace, tmp_path):
    """In another namespace than the gateway."""
    service = Service(cluster, cluster.namespace(f"{namespace}-llm"), free_port(), tmp_path)
    with contextlib.ExitStack() as engines:
        for pod, address in PODS.items():
            args = ["--token-ms", "10", "--log", f"{pod}.jsonl"]
            engine = mock(tokenweir, tmp_path, *args, listen=f"{address}:{service.port}")
            service.engines[pod] = engines.enter_context(engine)
        yield service


@pytest.fixture
def deploy(cluster, namespace, service):
    """Installs or upgrades the chart, with a pool for `service`."""
    source = f'{{ service = "vllm", namespace = "{service.namespace}", port = "http" }}'
    # Round robin shows within a few requests who is in the pool.
    config = f'[routing]\npolicy = "round_robin"\n[pools.p]\nkubernetes = {source}\n'
    return lambda **values: install(
        cluster, namespace, config=config, shutdown={"noticeSeconds": 0}, **values
    )


@pytest.fixture
def start(tokenweir, cluster, namespace, tmp_path):
    """Starts a pod of the installed chart."""
    with contextlib.ExitStack() as pods:
        yield lambda: pods.enter_context(Pod(cluster, namespace, tmp_path).running(tokenweir))


def ask(gateway, times=1):
    for _ in range(times):
        with gateway.chat(f"Question {next(PROMPTS)}", stream=True) as answer:
            text = answer.read().decode()
            assert answer.status == 200 and text.endswith("data: [DONE]\n\n"), text


def settles(gateway, *pods):
    """Waits until exactly these are up, and returns the seconds that it took."""
    began = time.monotonic()
    eventually(lambda: gateway.up() == set(pods))
    return time.monotonic() - began


@contextlib.contextmanager
def traffic(gateway):
    """Three clients ask throughout the block, and none of their requests may fail."""
    done = threading.Event()

    def client():
        answered = 0
        while not done.is_set():
            ask(gateway)
            answered += 1
        return answered

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(3)]
        try:
            yield
        finally:
            done.set()
        assert all(each.result() > 0 for each in clients)


def test_backends_follow_the_slices_and_no_request_fails(service, deploy, start, capsys):
    service.publish(a=READY, b=STARTING)
    service.publish("other-1", "other", c=READY)
    deploy()
    gateway = start()
    settles(gateway, "a")
    ask(gateway, 4)
    assert (service.served("b"), service.served("c")) == (0, 0)

    delays = []
    with traffic(gateway):
        for pods in ["ab", "b", "bc", "abc", "a", "c", "a"]:
            before = {pod: service.served(pod) for pod in pods}
            service.publish(**dict.fromkeys(pods, READY))
            delays.append(settles(gateway, *pods))
            eventually(lambda before=before: all(service.served(pod) > n for pod, n in before.items()))
        # A pod may be in two slices while it moves between them.
        service.publish("vllm-2", a=READY, b=READY)
        delays.append(settles(gateway, "a", "b"))
        assert sorted(backend["backend"] for backend in gateway.state()["backends"]) == ["a", "b"]
        service.cluster.api("DELETE", f"{service.slices}/vllm-2")
        delays.append(settles(gateway, "a"))
    with capsys.disabled():
        print(f"\nbackends followed {len(delays)} changes within {min(delays):.3f} to {max(delays):.3f} s")
    # The log, since a finding that came and went is a false alarm too.
    assert "finding" not in gateway.log.read_text()


def test_a_pool_looks_in_the_pods_own_namespace_by_default(cluster, namespace, service, start):
    Service(cluster, namespace, service.port, service.folder).publish(b=READY)
    service.publish(a=READY)
    install(cluster, namespace, config=POOL, shutdown={"noticeSeconds": 0})
    gateway = start()
    settles(gateway, "b")
    ask(gateway)
    assert (service.served("a"), service.served("b")) == (0, 1)


def test_a_terminating_pod_gets_no_new_request_and_finishes_its_stream(
    tokenweir, service, deploy, start, tmp_path
):
    service.publish(a=READY)
    deploy()
    gateway = start()
    settles(gateway, "a")
    usage = {"include_usage": True}
    with gateway.chat(stream=True, stream_options=usage, max_tokens=2000, ignore_eos=True) as stream:
        assert stream.readline().startswith(b"data: ")
        service.publish(a=TERMINATING, b=READY)
        settles(gateway, "b")
        ask(gateway, 6)
        assert (service.served("a"), service.served("b")) == (1, 6)
        # As the kubelet would. The engine finishes what it has, and takes no more.
        service.engines["a"].process.terminate()
        service.publish(b=READY)
        rest = stream.read().decode()
    assert '"completion_tokens":2000' in rest and rest.endswith("data: [DONE]\n\n")

    [log] = tmp_path.glob("pod-*/var/lib/tokenweir/audit")
    show = ["audit", "list", "--json", "--dir", log]
    eventually(lambda: len(output(tokenweir, *show).splitlines()) == 7)
    records = [json.loads(line) for line in output(tokenweir, *show).splitlines()]
    assert sorted((each["backend"], each["outcome"]) for each in records) == [("a", "ok"), *[("b", "ok")] * 6]


def test_terminating_pods_serve_while_none_is_ready(service, deploy, start):
    service.publish(a=READY, b=READY)
    deploy()
    gateway = start()
    settles(gateway, "a", "b")
    with traffic(gateway):
        service.publish(a=TERMINATING, b=STARTING)
        settles(gateway, "a")
        ask(gateway, 2)
        service.publish(a=TERMINATING, b=READY)
        settles(gateway, "b")


def test_an_api_outage_keeps_the_last_list(cluster, service, deploy, start):
    service.publish(a=READY, b=READY)
    deploy()
    gateway = start()
    settles(gateway, "a", "b")
    with traffic(gateway):
        with cluster.outage():
            finding = eventually(lambda: gateway.findings().get("discovery_failing"))
            assert finding["pool"] == "p"
            ask(gateway, 4)
            assert (gateway.up(), gateway.ask("/readyz")[0]) == ({"a", "b"}, 200)
        service.publish(b=READY, c=READY)
        settles(gateway, "b", "c")
    eventually(lambda: gateway.findings() == {})


def test_missing_rbac_is_a_finding_until_the_role_comes(service, deploy, start):
    service.publish(a=READY)
    deploy(rbac={"create": False})
    gateway = start()
    finding = eventually(lambda: gateway.findings().get("discovery_failing"))
    assert finding["pool"] == "p" and not finding.get("backend")
    assert "endpointslices" in finding["message"] and service.namespace in finding["message"]
    assert (gateway.ask("/healthz")[0], gateway.ask("/readyz")[0]) == (200, 503)

    deploy()
    settles(gateway, "a")
    eventually(lambda: gateway.findings() == {})
    ask(gateway)


def test_an_empty_service_is_a_finding_and_a_503(service, deploy, start):
    def is_empty():
        assert eventually(lambda: gateway.findings().get("pool_empty"))["pool"] == "p"
        with gateway.chat() as answer:
            assert (answer.status, json.load(answer)["error"]["code"]) == (503, "no_backend")
        assert (gateway.ask("/healthz")[0], gateway.ask("/readyz")[0]) == (200, 503)

    deploy()
    gateway = start()
    is_empty()
    service.publish(a=READY)
    settles(gateway, "a")
    eventually(lambda: gateway.findings() == {})
    ask(gateway)
    service.publish()
    is_empty()


def test_a_pods_series_and_findings_go_with_it(service, deploy, start):
    def series(pod):
        return [line for line in gateway.ask("/metrics")[1].splitlines() if f'backend="{pod}"' in line]

    service.publish(a=READY, b=READY, c=READY)
    deploy()
    gateway = start()
    settles(gateway, "a", "b", "c")
    eventually(lambda: ask(gateway) or all(service.served(pod) for pod in PODS))
    service.engines["b"].kill()
    assert eventually(lambda: gateway.findings().get("backend_down"))["backend"] == "b"
    assert series("a") and series("b")

    service.publish(c=READY)
    eventually(lambda: not series("a") and not series("b"))
    assert series("c") and gateway.findings() == {}


def test_the_role_allows_nothing_else(cluster, namespace, service, deploy, tmp_path):
    def allowed(account, where):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        stdin = json.dumps(review | {"spec": {"namespace": where}})
        ran = cluster.kubectl("create", "--validate=false", "-f-", "-o", "json", stdin=stdin, user=account)
        status = json.loads(succeeded(ran))["status"]
        assert not status["incomplete"]
        return {
            (verb, group, resource)
            for rule in status["resourceRules"]
            for verb, group, resource in itertools.product(
                rule["verbs"], rule["apiGroups"], rule["resources"]
            )
        }

    deploy()
    cluster.api("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": "nobody"}})
    ours, anyones = (cluster.account(namespace, name, tmp_path) for name in [NAME, "nobody"])
    granted = {(verb, "discovery.k8s.io", "endpointslices") for verb in ["list", "watch"]}
    for where, more in [(service.namespace, granted), (namespace, set()), ("default", set())]:
        assert allowed(ours, where) - allowed(anyones, where) == more
