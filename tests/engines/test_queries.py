"""Every query that we ship or print returns data from a real Prometheus.

PromQL answers a wrong name with nothing, not with an error. So the gateway is given traffic and
faults for every series, and each query, and each selector in it, must then find a number.
The only exceptions are the findings in NOT_STAGED, whose codes are checked against the source.
"""

import contextlib
import http.client
import http.server
import itertools
import json
import math
import re
import subprocess
import threading
import time
import urllib.error
import urllib.request

import pytest

from conftest import ROOT
from engine import CACHE, Engine, free_port, stop, wait_until_ready
from gateway import eventually, gateway
from prometheus import prometheus

DASHBOARD = ROOT / "config/grafana/dashboard.json"
RULE_TESTS = ROOT / "config/prometheus/tests.yml"
RULES = sorted(set(RULE_TESTS.parent.glob("*.yml")) - {RULE_TESTS})
# Unlike the dashboard's own `.*`, `.+` needs the label to exist.
VARIABLES = {"$__rate_interval": "1m", "$__range": "1h", "$pool": ".+", "$model": ".+", "$key": ".+"}
# One needs hours of history, the other a dead gateway. promtool shows them firing.
CANNOT_FIRE_HERE = {"TokenweirHitRatioFalling", "TokenweirNotScraped"}
# These need waits of many seconds, so they run here with their thresholds at 0.
RUN_WITHOUT_THRESHOLDS = {"TokenweirFirstTokenSlow", "TokenweirQueueSlow", "TokenweirQueueLong"}
# Findings with an alert that this scenario does not raise. Most need Valkey, discovery or a broken disk.
NOT_STAGED = {
    *("share_down", "limits_unshared", "replica_differs", "discovery_failing", "pool_empty"),
    *("audit_segment_altered", "audit_key_changed", "audit_rotation_failing", "audit_upkeep_failing"),
    *("audit_content_failing", "audit_stdout_failing", "guard_state_failing", "budget_state_failing"),
    *("bodies_full", "connections_full", "sampling_overridden", "settings_stale", "cache_shared", "mismatch"),
}
DATA_SECONDS = 45
GRID_COLUMNS = 24
SLEEPING_PAGES = {
    "/v1/models": (200, {"data": [{"id": "mock", "owned_by": "vllm"}]}),
    "/health_generate": (503, {"reason": "sleeping"}),
}
BROKEN_PAGES = {"/v1/models": SLEEPING_PAGES["/v1/models"], "/v1/chat/completions": (500, {})}
CONFIG = """
check_every = "200ms"
confirm = 1
expect = {{ defaults = {{ temperature = 0.6 }} }}

[pools.misdeclared]
backends = ["{misdeclared}"]
engine = "sglang"
generation_config = "{generation_config}"

[pools.dying]
backends = ["{dying}"]

[pools.asleep]
backends = ["{asleep}"]

[pools.half_broken]
backends = ["{broken}", "{sound}"]

[pools.measured]
backends = ["{honest}", "{swapped}"]
measure = true

[pools.cutting]
backends = ["{cutting}"]

# The prefill worker's context is too short, and the plain engine beside it hands nothing over.
[pools.prefill]
backends = ["{prefill}", "{plain}"]

[pools.decode]
backends = ["{decode}"]
prefill = "prefill"
prefill_min_tokens = 1

[models.mock]
pool = "p"
default = {{ max_tokens = 8 }}
shadow.force = {{ top_p = 0.5 }}

[models.odd]
pool = "misdeclared"
served_as = "mock"

[models.gone]
pool = "dying"
served_as = "mock"

[models.shaky]
pool = "half_broken"
served_as = "mock"

[models.suspect]
pool = "measured"
served_as = "mock"

[models.cut]
pool = "cutting"
served_as = "mock"

[models.split]
pool = "decode"
served_as = "mock"

[models.misnamed]
pool = "half_broken"
served_as = "unlisted"

[experiments.heat]
models = ["mock"]
unit = ["body:user"]
arms.cool.force = {{ temperature = 0.2 }}
arms.warm.force = {{ temperature = 0.9 }}
guard.never_sent = "higher"

[experiments.ended]
models = ["shaky"]
unit = ["body:user"]
arms.bad.force = {{ top_k = 2 }}
arms.control.force = {{ top_k = 9 }}

[keys.team]
secrets = ["env:TEAM_KEY"]

[keys.limited]
secrets = ["env:LIMITED_KEY"]
rate = "1/min"

[keys.former]
expires = 2020-01-01

[jwt]
issuer = "{unavailable}"
audience = "tokenweir"
jwks = "{unavailable}/jwks"
claim = "groups"

[deadlines]
silence = "1s"

[traces]
endpoint = "{unavailable}"

[audit]
rotate_every = "1s"
otlp = "{unavailable}"
"""
KEYS = {"TEAM_KEY": "the-secret-of-the-team-key", "LIMITED_KEY": "the-secret-of-the-limited-key"}


@contextlib.contextmanager
def mock(tokenweir, folder, *args, port=None):
    address = f"127.0.0.1:{port or free_port()}"
    log = folder / f"{address}.log"
    with log.open("wb") as out:
        command = [tokenweir, "mock-engine", "--listen", address, *args]
        process = subprocess.Popen(command, stderr=out, process_group=0)
    try:
        wait_until_ready(process, f"http://{address}/health", log)
        yield Engine("mock", f"http://{address}", "mock", log, list, None)
    finally:
        stop(process)


class Asleep(http.server.BaseHTTPRequestHandler):
    """Answers the gateway's own questions as a sleeping vLLM does."""

    pages = SLEEPING_PAGES
    other_pages = (404, {})

    def do_GET(self):
        status, page = self.pages.get(self.path, self.other_pages)
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(page).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Broken(Asleep):
    """Passes its health checks, and fails every chat."""

    pages = BROKEN_PAGES


class Unavailable(Asleep):
    """Stands in for a collector and an identity provider that are out of order."""

    other_pages = (503, {})


class Cutting(Broken):
    """Begins each stream, and then spoils it as the request's `user` says."""

    def do_POST(self):
        if self.path != "/v1/chat/completions":
            return self.do_GET()
        fault = json.loads(self.rfile.read(int(self.headers["content-length"]))).get("user")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b'data: {"choices": [{"index": 0, "delta": {"content": "A weir"}}]}\n\n')
        if fault == "error":
            self.wfile.write(b'data: {"error": {"message": "lost", "code": 500}}\n\ndata: [DONE]\n\n')
        elif fault == "silence":
            self.rfile.read()  # Until the gateway hangs up.


@contextlib.contextmanager
def scripted(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def ask(url, key="TEAM_KEY", **fields):
    # A prompt for each user spreads them over the backends.
    messages = [{"role": "user", "content": f"{fields.get('user')}: tell me about the weir. " * 10}]
    body = json.dumps({"model": "mock", "messages": messages, "max_tokens": 4, **fields}).encode()
    headers = {"content-type": "application/json", "authorization": f"Bearer {KEYS[key]}"}
    post(f"{url}/v1/chat/completions", body, headers)


def post(url, body=b"", headers=None):
    request = urllib.request.Request(url, body, headers or {})
    with (
        contextlib.suppress(urllib.error.HTTPError, http.client.IncompleteRead),
        urllib.request.urlopen(request, timeout=60) as reply,
    ):
        reply.read()


def traffic(weir, bypassed):
    for user in range(24):
        ask(weir.url, user=f"u{user}", stream=user % 2 == 1, topP=0.5)
    for _ in range(32):
        ask(weir.url, user="greedy", top_k=1)
    for user in range(12):
        ask(weir.url, model="shaky", user=f"s{user}")
    # Alerts on traffic need a count of failures, and a share.
    for user in range(12):
        ask(weir.url, model="gone")
        ask(weir.url, model="cut", stream=True, user="error")
        ask(weir.url, model="cut", stream=True, user="cut")
        ask(weir.url, model="split", user=f"d{user}")
    for _ in range(32):
        ask(weir.url, key="LIMITED_KEY")
    ask(weir.url, model="odd")
    ask(bypassed.url)


@pytest.fixture(scope="module")
def troubled(tokenweir, tmp_path_factory):
    """A Prometheus that watches a gateway with every kind of trouble, and a function that sends traffic."""
    folder, port = tmp_path_factory.mktemp("queries"), free_port()
    generation_config = folder / "generation_config.json"
    generation_config.write_text('{"temperature": 0.1}')
    with contextlib.ExitStack() as lasting:
        environment = lasting.enter_context(pytest.MonkeyPatch.context())
        for name, value in {**KEYS, "OTEL_BSP_SCHEDULE_DELAY": "100"}.items():
            environment.setenv(name, value)
        with contextlib.ExitStack() as passing:
            restarting = passing.enter_context(mock(tokenweir, folder, port=port))
            dying = passing.enter_context(mock(tokenweir, folder))
            steady = lasting.enter_context(mock(tokenweir, folder))
            sglang = lasting.enter_context(mock(tokenweir, folder, "--engine", "sglang"))
            odd = lasting.enter_context(mock(tokenweir, folder, "--no-cache-report"))
            sleeper = lasting.enter_context(scripted(Asleep))
            broken = lasting.enter_context(scripted(Broken))
            sound = lasting.enter_context(mock(tokenweir, folder))
            honest = lasting.enter_context(mock(tokenweir, folder))
            faults = ["--weights", "1", "--scale-temperature", "2"]
            swapped = lasting.enter_context(mock(tokenweir, folder, *faults))
            short = ["--context-length", "4096"]
            prefill = lasting.enter_context(mock(tokenweir, folder, "--role", "prefill", *short))
            decode = lasting.enter_context(mock(tokenweir, folder, "--role", "decode"))
            plain = lasting.enter_context(mock(tokenweir, folder))
            config = CONFIG.format(
                misdeclared=odd.url,
                dying=dying.url,
                asleep=sleeper,
                broken=broken,
                sound=sound.url,
                honest=honest.url,
                swapped=swapped.url,
                prefill=prefill.url,
                decode=decode.url,
                plain=plain.url,
                cutting=lasting.enter_context(scripted(Cutting)),
                unavailable=lasting.enter_context(scripted(Unavailable)),
                generation_config=generation_config,
            )
            engines = [restarting, steady, sglang]
            weir = lasting.enter_context(gateway(tokenweir, engines, config, top="anonymous = true"))
        post(f"{weir.admin}/api/experiments/ended/arms/bad/stop")
        weir.audit.with_name("gateway.toml").write_text("not TOML")
        post(f"{weir.admin}/api/reload")
        ask(weir.url, model="cut", stream=True, user="silence")
        other = ["--default", "temperature=0.8", "--default", "top_k=40"]
        lasting.enter_context(mock(tokenweir, folder, *other, port=port))
        # The next segment finds a file where its folder was.
        weir.audit.rename(folder / "audit")
        weir.audit.touch()
        server = lasting.enter_context(prometheus([weir.admin, steady.url, sglang.url], folder, RULES))
        eventually(lambda: server.value("sum(up)") == 3)
        yield server, lambda: traffic(weir, odd)


def dashboard_queries(_):
    def within(node):
        if isinstance(node, dict):
            if "expr" in node:
                yield node["expr"]
            if node.get("type") == "query":
                metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", node["query"]).groups()
                yield f'{metric}{{{label}!=""}}'
            node = list(node.values())
        if isinstance(node, list):
            for child in node:
                yield from within(child)

    for query in within(json.loads(DASHBOARD.read_text())):
        yield re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)


def recording_queries(server):
    for rule in server.rules():
        if rule["type"] == "recording":
            yield from (rule["query"], rule["name"])


def alerts(server):
    return {rule["name"]: rule for rule in server.rules() if rule["type"] == "alerting"}


def alert_queries(server):
    for name, rule in alerts(server).items():
        if name in CANNOT_FIRE_HERE:
            yield from selectors(rule["query"])
        elif name in RUN_WITHOUT_THRESHOLDS:
            yield re.sub(r">=? \d+", ">= 0", rule["query"])
        else:
            yield rule["query"]


def finding_codes(query, operator="=~?"):
    return [code for codes in re.findall(rf'code{operator}"([\w|]+)"', query) for code in codes.split("|")]


def documented_queries(_):
    """A blank line parts the queries of a block."""
    for file in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for block in re.findall(r"^ *```promql\n(.*?)^ *```", file.read_text(), re.M | re.S | re.I):
            yield from block.strip().split("\n\n")


def selectors(query):
    """Each by itself, and each choice of a `=~` too: `or` and `|` would hide one that is dead."""
    code = re.sub(r"(?m)^\s*#.*", "", query)
    found = re.findall(r"(?<![\w:])(?:\w*:)?(?:tokenweir_|vllm:|sglang:)[\w:]+(?:\{[^}]*\})?", code)
    assert found, f"no selector in {query}"
    for selector in found:
        yield selector
        for choices in re.findall(r'=~"([\w|]+)"', selector):
            yield from (selector.replace(f'"{choices}"', f'"{one}"') for one in choices.split("|"))


def without_data(server, queries):
    def has_data(query):
        try:
            return any(math.isfinite(float(series["value"][1])) for series in server.series(query))
        except urllib.error.HTTPError as error:
            pytest.fail(f"{query}: {error.read().decode()}")

    def is_staged(query):
        codes = set(finding_codes(query))
        return not codes or not codes <= NOT_STAGED

    parts = {part for query in queries for part in [query, *selectors(query)]}
    return sorted(part for part in parts if is_staged(part) and not has_data(part))


@pytest.mark.parametrize("find", [dashboard_queries, recording_queries, alert_queries, documented_queries])
def test_every_query_returns_data(troubled, find):
    server, send_traffic = troubled
    queries = list(find(server))
    print(len(queries), "queries")
    assert queries
    deadline = time.monotonic() + DATA_SECONDS
    while (empty := without_data(server, queries)) and time.monotonic() < deadline:
        send_traffic()
        time.sleep(1)
    assert not empty, "\n".join(empty)


@pytest.mark.parametrize(
    ("query", "dead"),
    [
        ("sum(tokenweir_prefix_cache_hits) or vector(0)", "tokenweir_prefix_cache_hits"),
        ('tokenweir_requests_in_flight{pool=~"p|q"}', 'tokenweir_requests_in_flight{pool=~"q"}'),
        ("0 * tokenweir_audit_lost_total / 0", "0 * tokenweir_audit_lost_total / 0"),
    ],
)
def test_a_dead_query_is_noticed(troubled, query, dead):
    assert without_data(troubled[0], [query]) == [dead]


def test_each_alert_fires_and_keeps_quiet_when_it_should(troubled):
    for arguments in (["check", "rules", *RULES], ["test", "rules", RULE_TESTS]):
        done = subprocess.run([CACHE / "promtool/promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    names = set(alerts(troubled[0]))
    cases = RULE_TESTS.read_text()
    assert names == set(re.findall(r"alertname: (\w+)\n +exp_alerts:\n +- ", cases))
    assert names == set(re.findall(r"alertname: (\w+), exp_alerts: \[\]", cases))


def test_each_finding_has_one_alert_and_alerts_name_only_real_findings(troubled):
    rules = alerts(troubled[0])
    # TokenweirArmHarmful reads a gauge of its own, which names the arm.
    named = ["arm_harmful", *(code for rule in rules.values() for code in finding_codes(rule["query"]))]
    assert sorted(named) == sorted(set(finding_codes(rules["TokenweirOtherFinding"]["query"], "!~")))
    assert set(named) >= NOT_STAGED
    variants = re.findall(r"^    ([A-Z]\w+),$", (ROOT / "src/core/record/finding.rs").read_text(), re.M)
    assert not set(named) - {re.sub(r"\B(?=[A-Z])", "_", variant).lower() for variant in variants}


def test_the_docs_give_each_alerts_severity_and_wait(troubled):
    row = r"^\| `(\w+)` \| (critical|warning|info) \|.*\| (?:(\d+) min|at once) \|$"
    rows = re.findall(row, (ROOT / "docs/metrics.md").read_text(), re.M)
    documented = {f"Tokenweir{name}": (severity, 60 * int(wait or 0)) for name, severity, wait in rows}
    rules = alerts(troubled[0])
    assert documented == {name: (it["labels"]["severity"], it["duration"]) for name, it in rules.items()}


def test_the_dashboards_panels_have_unique_ids_and_fill_the_grid_without_overlap():
    """No test opens the dashboard in Grafana."""
    panels = json.loads(DASHBOARD.read_text())["panels"]
    assert len({panel["id"] for panel in panels}) == len({panel["title"] for panel in panels}) == len(panels)
    boxes = [panel["gridPos"] for panel in panels]
    assert boxes == sorted(boxes, key=lambda box: (box["y"], box["x"]))
    cells = [
        cell
        for box in boxes
        for cell in itertools.product(
            range(box["y"], box["y"] + box["h"]), range(box["x"], box["x"] + box["w"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // GRID_COLUMNS), range(GRID_COLUMNS)))
