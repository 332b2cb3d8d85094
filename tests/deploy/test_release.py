"""The chart, installed by Helm on a real API server, and its pods run as processes."""

import json

import pytest

from chart import CHART, NAME, POOL, helm, install
from gateway import eventually
from pod import Pod
from programs import ROOT, output, succeeded, tool
from servers import mock, reply, valkey

STORAGE = {"storage": {"enabled": True}}
QUICK = {"noticeSeconds": 0}
EVERYTHING = """
[pools.qwen]
kubernetes = { service = "vllm", port = "http" }
generation_config = "generation_config.json"
api_key = "env:ENGINE_KEY"

[pools.other]
dns = "vllm.llm.svc:8000"

[models.qwen3]
pool = "qwen"
clamp = { max_tokens = { max = 4096 } }
default = { max_tokens = 1024 }

[keys.search]
secrets = ["file:/secrets/callers/search"]

[share]
url = "redis://valkey:6379"

[audit]
otlp = "http://collector:4318"
content = { dir = "/var/lib/tokenweir/content" }
"""


@pytest.fixture(scope="module")
def operator(cluster):
    """The Prometheus Operator's two kinds. Their schemas are not here, so any `spec` passes."""
    group = "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    for kind in ["ServiceMonitor", "PrometheusRule"]:
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
        definition = {"metadata": {"name": f"{names['plural']}.{group}"}, "spec": spec}
        cluster.api("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    eventually(lambda: cluster.kubectl("get", "servicemonitors,prometheusrules").returncode == 0)


@pytest.fixture
def pool(tokenweir, tmp_path):
    with mock(tokenweir, tmp_path) as engine:
        yield f'[pools.p]\nbackends = ["{engine.url}"]\nshared = true\n'


def put_secret(cluster, namespace, name, **data):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}
    cluster.api("PATCH", f"/api/v1/namespaces/{namespace}/secrets/{name}", secret)


def chart_secrets(cluster, namespace):
    return [cluster.get(namespace, "secret", f"{NAME}-{which}")["data"] for which in ["audit", "admin"]]


@pytest.mark.usefixtures("operator")
def test_with_everything_on_it_is_accepted_as_restricted_and_passes_check(
    tokenweir, cluster, namespace, tmp_path
):
    put_secret(cluster, namespace, "callers", search="a caller's key")
    install(
        cluster,
        namespace,
        config=EVERYTHING,
        files={"generation_config.json": (ROOT / "config/generation_config.json").read_text()},
        secrets=["callers"],
        env=[{"name": "ENGINE_KEY", "value": "an engine's key"}],
        envFrom=[{"secretRef": {"name": "callers"}}],
        image={"repository": "registry.invalid/tokenweir", "tag": "1", "pullSecrets": ["registry"]},
        audit={"storage": {"enabled": True, "storageClass": "files"}},
        service={"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
        serviceAccount={"name": "gateway", "annotations": {"a": "b"}},
        disruptionBudget={"maxUnavailable": "25%"},
        ipv6=True,
        podLabels={"team": "search"},
        podAnnotations={"a": "b"},
        nodeSelector={"pool": "cpu"},
        tolerations=[{"key": "gateway", "operator": "Exists"}],
        **{part: {"enabled": True} for part in ["serviceMonitor", "prometheusRule", "dashboard"]},
    )
    for kind in ["service", "poddisruptionbudget", "servicemonitor", "prometheusrule"]:
        assert cluster.get(namespace, kind, NAME)["spec"]

    pod = Pod(cluster, namespace, tmp_path)

    def create(spec):
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": spec}
        return cluster.kubectl(
            "create", "-n", namespace, "--dry-run=server", "-f-", stdin=json.dumps(manifest)
        )

    succeeded(create(pod.spec))
    assert 'violates PodSecurity "restricted' in create(pod.spec | {"securityContext": {}}).stderr
    assert pod.container["securityContext"]["readOnlyRootFilesystem"]
    assert {"name": "scratch", "mountPath": "/tmp"} in pod.container["volumeMounts"]

    said = output(
        tokenweir, "check", "--config", pod.path("/etc/tokenweir/gateway.toml"), env=pod.environment()
    )
    assert "pools: 2, models: 1, keys: 1, findings: 0" in said


def test_the_notes_warn_of_what_the_defaults_lose(cluster, namespace):
    notes = install(cluster, namespace, service={"type": "NodePort"})
    for warning in ["ends with its pod", "is full", "share no routing state", "[pools.p]", "has no [keys]"]:
        assert warning in notes
    config = POOL + '[share]\nurl = "a"\n[audit]\nmax_total = "16GiB"'
    assert "WARNING" not in install(cluster, namespace, config=config, audit=STORAGE)


def test_one_replica_may_have_a_volume_of_one_node(cluster, namespace):
    install(cluster, namespace)
    install(
        cluster, namespace, replicas=1, audit={"storage": {"enabled": True, "accessMode": "ReadWriteOnce"}}
    )
    assert cluster.get(namespace, "deployment", NAME)["spec"]["strategy"] == {"type": "Recreate"}


def test_the_secrets_survive_an_upgrade_and_the_log_survives_an_uninstall(cluster, namespace):
    install(cluster, namespace, audit=STORAGE)
    audit, admin = chart_secrets(cluster, namespace)
    claim = cluster.get(namespace, "pvc", f"{NAME}-audit")["metadata"]["uid"]
    install(cluster, namespace, audit=STORAGE, replicas=3)
    assert chart_secrets(cluster, namespace) == [audit, admin]

    output(tool("helm"), "uninstall", NAME, "--kubeconfig", cluster.admin, "--namespace", namespace)
    install(cluster, namespace, audit=STORAGE)
    assert chart_secrets(cluster, namespace)[0] == audit
    kept = cluster.get(namespace, "pvc", f"{NAME}-audit")["metadata"]
    assert (kept["uid"], kept.get("deletionTimestamp")) == (claim, None)


def test_rendering_without_a_cluster_cannot_replace_the_audit_secret(cluster, namespace):
    def apply():
        manifests = succeeded(helm("template", NAME, CHART, "--namespace", namespace))
        return cluster.kubectl("apply", "-f-", stdin=manifests)

    succeeded(apply())
    before = chart_secrets(cluster, namespace)[0]
    assert "immutable" in apply().stderr
    assert chart_secrets(cluster, namespace)[0] == before


def test_existing_secrets_are_used_and_none_is_made(tokenweir, cluster, namespace, pool, tmp_path):
    put_secret(cluster, namespace, "ours", chain="a long secret for the chain", operator="a long token")
    audit = {"secret": {"existingSecret": "ours", "key": "chain"}}
    admin = {"token": {"existingSecret": "ours", "key": "operator"}}
    install(cluster, namespace, config=pool, audit=audit, admin=admin, shutdown=QUICK)
    assert f"secret/{NAME}" not in succeeded(cluster.kubectl("get", "secrets", "-n", namespace, "-o", "name"))

    pod = Pod(cluster, namespace, tmp_path)
    with pod.running(tokenweir) as gateway:
        assert (gateway.token, gateway.ask("/api/state")[0]) == ("a long token", 200)
        probes = [pod.container[f"{kind}Probe"]["httpGet"]["path"] for kind in ["readiness", "liveness"]]
        for path, status in [*((path, 200) for path in probes), ("/metrics", 200), ("/api/state", 401)]:
            with reply(gateway.admin + path) as answer:
                assert answer.status == status, path
    verify = ["audit", "verify", "--dir", pod.path("/var/lib/tokenweir/audit"), "--secret", "env:SECRET"]
    output(tokenweir, *verify, env={"SECRET": "a long secret for the chain"})


def test_replicas_and_their_successors_leave_one_log_with_equal_digests(
    tokenweir, cluster, namespace, pool, tmp_path
):
    def ask(gateway):
        with gateway.chat("The same for all") as answer:
            assert answer.status == 200
            answer.read()

    install(cluster, namespace, config=pool, audit=STORAGE, shutdown=QUICK)
    with Pod(cluster, namespace, tmp_path).running(tokenweir) as lasting:
        with Pod(cluster, namespace, tmp_path).running(tokenweir) as passing:
            ask(passing)
        install(cluster, namespace, config=pool + "[audit]\nrequired = true", audit=STORAGE, shutdown=QUICK)
        pod = Pod(cluster, namespace, tmp_path)
        with pod.running(tokenweir) as successor:
            ask(successor)
            ask(lasting)

    log = ["--dir", pod.path("/var/lib/tokenweir/audit")]
    output(
        tokenweir, "audit", "verify", *log, "--secret", "env:TOKENWEIR_AUDIT_SECRET", env=pod.environment()
    )
    records = [json.loads(line) for line in output(tokenweir, "audit", "list", "--json", *log).splitlines()]
    assert len({record["instance"] for record in records}) == len(records) == 3
    assert len({record["prompt_digest"] for record in records}) == 1


def test_a_running_pod_takes_up_a_changed_config_map_and_secret(
    tokenweir, cluster, namespace, pool, tmp_path
):
    install(cluster, namespace, config=pool, shutdown=QUICK)
    pod = Pod(cluster, namespace, tmp_path)
    with pod.running(tokenweir) as gateway:
        before = gateway.state()["config"]
        install(cluster, namespace, config=pool + "[models.mock]\nforce.temperature = 0.25", shutdown=QUICK)
        assert cluster.get(namespace, "deployment", NAME)["metadata"]["generation"] == 1
        pod.sync()
        eventually(lambda: gateway.state()["config"] != before)
        with gateway.chat() as answer:
            assert "temperature=0.25" in answer.headers["x-tokenweir-params"]

        succeeded(cluster.kubectl("delete", "secret", f"{NAME}-admin", "-n", namespace))
        put_secret(cluster, namespace, f"{NAME}-admin", token="another long token")
        pod.sync()
        eventually(lambda: gateway.ask("/api/state")[0] == 401)


def test_a_pod_reaches_valkey_with_a_password_from_a_secret(tokenweir, cluster, namespace, pool, tmp_path):
    put_secret(cluster, namespace, "valkey", password="for-valkey")
    env = [{"name": "VALKEY", "valueFrom": {"secretKeyRef": {"name": "valkey", "key": "password"}}}]
    with valkey(tmp_path, "--requirepass", "for-valkey") as store:
        config = f'{pool}[share]\nurl = "{store.url}"\npassword = "env:VALKEY"'
        install(cluster, namespace, config=config, env=env, shutdown=QUICK)
        with Pod(cluster, namespace, tmp_path).running(tokenweir) as gateway:
            with gateway.chat() as answer:
                assert answer.status == 200
            count = [
                tool("valkey-cli"),
                "-h",
                "127.0.0.1",
                "-p",
                str(store.port),
                "-a",
                "for-valkey",
                "dbsize",
            ]
            eventually(lambda: int(output(*count)) > 0)
            assert "share_down" not in gateway.findings()
