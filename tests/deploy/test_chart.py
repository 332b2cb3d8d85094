"""What the chart renders and refuses, without a cluster."""

import re
import shutil
import tomllib

import pytest
import yaml

from chart import CHART, NAME, POOL, helm, render
from programs import ROOT, output, succeeded, tool

MONITORING = {part: {"enabled": True} for part in ["serviceMonitor", "prometheusRule", "dashboard"]}
TLS = '[tls]\ncertificate = "/secrets/tls/tls.crt"\nkey = "/secrets/tls/tls.key"\nadmin = true\n'


def template(**values):
    return render(**values)[f"Deployment/{NAME}"]["spec"]["template"]


def config_text(**values):
    return render(**values)[f"ConfigMap/{NAME}"]["data"]["gateway.toml"]


def test_it_passes_lint_and_has_the_programs_version():
    succeeded(helm("lint", "--strict", CHART, **MONITORING))
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert template()["spec"]["containers"][0]["image"] == f"registry.invalid/tokenweir:{version}"


def test_its_archive_has_the_rules_and_the_dashboard_of_config(tmp_path):
    output(tool("helm"), "package", CHART, "--destination", tmp_path)
    objects = render(next(tmp_path.glob("*.tgz")), **MONITORING)
    files = set((ROOT / "config/prometheus").glob("*.yml")) - {ROOT / "config/prometheus/tests.yml"}
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    rendered = objects[f"PrometheusRule/{NAME}"]["spec"]["groups"]
    assert {group["name"]: group for group in rendered} == {group["name"]: group for group in groups}
    dashboard = objects[f"ConfigMap/{NAME}-dashboard"]["data"]["tokenweir.json"]
    assert dashboard == (ROOT / "config/grafana/dashboard.json").read_text()


@pytest.mark.parametrize("name", ["alerts.yml", "dashboard.json"])
def test_a_link_that_was_checked_out_as_text_is_refused(tmp_path, name):
    copy = shutil.copytree(CHART, tmp_path / "chart")
    (copy / "files" / name).write_text(str((CHART / "files" / name).readlink()))
    assert f"files/{name} in the chart must be a link" in helm("template", NAME, copy, **MONITORING).stderr


def test_the_admin_port_is_scraped_and_never_exposed():
    objects = render(service={"type": "LoadBalancer"}, **MONITORING)
    clients, admin = objects[f"Service/{NAME}"], objects[f"Service/{NAME}-admin"]
    assert [port["targetPort"] for port in clients["spec"]["ports"]] == ["clients"]
    assert admin["spec"]["clusterIP"] == "None"
    monitor = objects[f"ServiceMonitor/{NAME}"]["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    assert [each for each in [clients, admin] if wanted <= each["metadata"]["labels"].items()] == [admin]
    assert [each["port"] for each in monitor["endpoints"]] == [
        port["name"] for port in admin["spec"]["ports"]
    ]


def test_probes_and_scrapes_follow_tls_on_the_admin_port():
    monitor = {"enabled": True, "tlsConfig": {"serverName": "gateway.test"}}
    objects = render(config=POOL + TLS, secrets=["tls"], serviceMonitor=monitor)
    [container] = objects[f"Deployment/{NAME}"]["spec"]["template"]["spec"]["containers"]
    probes = [container[f"{kind}Probe"] for kind in ["startup", "readiness", "liveness"]]
    assert {probe["httpGet"]["scheme"] for probe in probes} == {"HTTPS"}
    assert objects[f"ServiceMonitor/{NAME}"]["spec"]["endpoints"][0]["scheme"] == "https"


def test_the_grace_period_covers_notice_and_drain():
    shutdown = {"noticeSeconds": 20, "drainSeconds": 1_000_000}
    assert tomllib.loads(config_text(shutdown=shutdown))["shutdown"] == {"notice": "20s", "drain": "1000000s"}
    assert template(shutdown=shutdown)["spec"]["terminationGracePeriodSeconds"] == 1_000_035


def test_without_kubernetes_pools_the_pod_has_no_role_and_no_token():
    objects = render(config='[pools.p]\ndns = "vllm.llm.svc:8000"')
    assert not [name for name in objects if "Role" in name]
    assert objects[f"Deployment/{NAME}"]["spec"]["template"]["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    "audit",
    [
        "",
        "[audit]\nrequired = true",
        "  [ audit ] # ours\r\nrequired = true\r\n",
        '[audit.content]\ndir = "/var/lib/tokenweir/content"',
    ],
)
def test_the_configuration_keeps_its_meaning_and_its_order(audit):
    arms = "[experiments.e]\narms.warm.force.top_k = 40\narms.cool.force.temperature = 1.0\n"
    text = config_text(config=f"\ufeff{POOL}{arms}{audit}")
    assert arms in text
    given, got = tomllib.loads(POOL + arms + audit), tomllib.loads(text)
    assert got.pop("audit") == given.pop("audit", {}) | {"secret": "env:TOKENWEIR_AUDIT_SECRET"}
    assert got.keys() - given.keys() == {"admin_token", "shutdown"}
    assert {key: got[key] for key in given} == given


@pytest.mark.parametrize(
    ("change", "rolls"),
    [
        ('[audit]\nretain = "30d"', True),
        ('[share]\nurl = "redis://profile:6379"', True),
        ('[traces]\nendpoint = "http://collector:4318"', True),
        ('[deadlines]\nconnect = "5s"', True),
        ('[tls]\ntrust = "authorities.pem"', True),
        ('[deadlines]\nsilence = "5s"', False),
        ("[models.m]\nforce = { top_k = 20 }", False),
        ('[pools.q]\nbackends = ["gpu-1:8000"]', False),
    ],
)
def test_pods_roll_only_for_what_a_reload_cannot_take_up(change, rolls):
    files = {"authorities.pem": "one"}
    assert (template(config=POOL + change, files=files) != template(files=files)) == rolls


def test_pods_roll_for_other_authorities_but_not_for_other_files():
    config = POOL + '[tls]\ntrust = "a.pem"'
    before = template(config=config, files={"a.pem": "1", "b.json": "1"})
    assert template(config=config, files={"a.pem": "2", "b.json": "1"}) != before
    assert template(config=config, files={"a.pem": "1", "b.json": "2"}) == before


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "image.repository is empty"),
        ({"config": ""}, "config has no [pools.NAME] table"),
        ({"config": "[pools.p"}, "config is not TOML: toml: line 1"),
        ({"config": {"pools": {}}}, "'/config': got object, want string"),
        ({"config": "pools = 3"}, "pools must be a table"),
        ({"config": '[pools]\nbackends = ["a:1"]'}, "a pool has a name"),
        ({"config": POOL + 'dns = "a:1"'}, "exactly one of backends, dns and kubernetes"),
        ({"config": '[pools.p]\nkubernetes = "vllm"'}, "pools.p.kubernetes must name a Service"),
        ({"config": 'listen = "0.0.0.0:80"\n' + POOL}, "config sets listen, which the chart sets"),
        ({"config": POOL + '[shutdown]\ndrain = "1h"'}, "config sets shutdown"),
        ({"config": POOL + '[audit]\ndir = "audit"'}, "use audit.storage"),
        ({"config": "audit = { required = true }\n" + POOL}, "under a line [audit]"),
        ({"config": POOL + '[audit]\ncontent = { dir = "content" }'}, "must be on the writable volume"),
        ({"config": POOL + 'api_key = "env:KEY"'}, "env:KEY, which the pod does not have"),
        ({"config": POOL + '[keys.a]\nsecrets = ["file:/secrets/keys/a"]'}, "listed in secrets"),
        ({"config": POOL + '[share]\npassword = "env:WORD"'}, "env:WORD, which the pod does not have"),
        ({"config": POOL + 'api_key = "file:/key"'}, "put anonymous = true at the top"),
        ({"config": POOL + '[jwt]\njwks = "jwks.json"'}, "the file jwks.json, which the pod does not have"),
        ({"config": POOL + 'generation_config = "g.json"'}, "add it to files"),
        ({"config": POOL + 'expect.weights = "w.json"'}, "the file w.json, which the pod does not have"),
        ({"config": POOL + TLS, "secrets": ["tls"], **MONITORING}, "serviceMonitor.tlsConfig must say"),
        ({"files": {"gateway.toml": ""}}, "files cannot have a gateway.toml"),
        ({"audit": {"storage": {"existingClaim": "logs"}}}, "set audit.storage.enabled too"),
        ({"audit": {"storage": {"enabled": True, "accessMode": "ReadWriteOnce"}}}, "2 replicas cannot share"),
        ({"serviceAccount": {"create": False}}, "serviceAccount.name must name an existing one"),
        ({"replicaCount": 3}, "'replicaCount' not allowed"),
        ({"shutdown": {"drainSeconds": "5min"}}, "'/shutdown/drainSeconds': got string, want integer"),
    ],
)
def test_bad_values_are_refused_with_the_reason(values, message):
    ran = helm("template", NAME, CHART, **values)
    assert ran.returncode == 1
    assert message in ran.stderr


def test_a_claim_value_is_not_taken_for_a_reference():
    jwt = '[jwt]\njwks = "https://idp.test/keys"\n[keys.a]\nclaim_values = ["env:prod"]\n'
    assert jwt in config_text(config=POOL + jwt)


def test_the_manuals_values_render():
    [values] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    assert f"PersistentVolumeClaim/{NAME}-audit" in render(**yaml.safe_load(values))


def test_the_manuals_values_for_prefill_and_decode_render():
    [values] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/disaggregation.md").read_text(), re.DOTALL)
    assert tomllib.loads(config_text(**yaml.safe_load(values)))["pools"]["decode"]["prefill"] == "prefill"
