"""Every query that we ship or print returns data from a real Prometheus.

PromQL answers a wrong name with nothing, not with an error. So the gateway is given traffic and
faults for every series, and each query, and each selector in it, must then find a number.
"""

import contextlib
import http.server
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

RULE_TESTS = ROOT / "config/prometheus/tests.yml"
RULES = sorted(set(RULE_TESTS.parent.glob("*.yml")) - {RULE_TESTS})
# Unlike the dashboard's own `.*`, `.+` needs the label to exist.
VARIABLES = {"$__rate_interval": "1m", "$__range": "1h", "$pool": ".+", "$model": ".+"}
# One needs hours of history, the other a dead gateway. promtool shows them firing.
CANNOT_FIRE_HERE = {"TokenweirHitRatioFalling", "TokenweirNotScraped"}
DATA_SECONDS = 45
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

[experiments.heat]
models = ["mock"]
unit = ["body:user"]
arms.cool.force = {{ temperature = 0.2 }}
arms.warm.force = {{ temperature = 0.9 }}

[experiments.ended]
models = ["shaky"]
unit = ["body:user"]
arms.bad.force = {{ top_k = 2 }}
arms.control.force = {{ top_k = 9 }}

# Series by key exist only with keys.
[keys.team]
secrets = ["sha256:6e60e2d2bb03c56fe8a40b4278c2041fbbb478f889136cdb0b567eda317516c5"]

[audit]
rotate_every = "1s"
"""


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

    def do_GET(self):
        status, page = self.pages.get(self.path, (404, {}))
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


@contextlib.contextmanager
def scripted(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def ask(url, **fields):
    # A prompt for each user spreads them over the backends.
    messages = [{"role": "user", "content": f"{fields.get('user')}: tell me about the weir. " * 10}]
    body = json.dumps({"model": "mock", "messages": messages, "max_tokens": 4, **fields}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"content-type": "application/json"})
    with contextlib.suppress(urllib.error.HTTPError), urllib.request.urlopen(request, timeout=60) as reply:
        reply.read()


def traffic(weir, bypassed):
    for user in range(24):
        ask(weir.url, user=f"u{user}", stream=user % 2 == 1, topP=0.5)
    for _ in range(32):
        ask(weir.url, user="greedy", top_k=1)
    for user in range(12):
        ask(weir.url, model="shaky", user=f"s{user}")
    ask(weir.url, model="odd")
    ask(weir.url, model="gone")
    ask(bypassed.url)


@pytest.fixture(scope="module")
def troubled(tokenweir, tmp_path_factory):
    """A Prometheus that watches a gateway with every kind of trouble, and a function that sends traffic."""
    folder, port = tmp_path_factory.mktemp("queries"), free_port()
    generation_config = folder / "generation_config.json"
    generation_config.write_text('{"temperature": 0.1}')
    with contextlib.ExitStack() as lasting:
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
            config = CONFIG.format(
                misdeclared=odd.url,
                dying=dying.url,
                asleep=sleeper,
                broken=broken,
                sound=sound.url,
                honest=honest.url,
                swapped=swapped.url,
                generation_config=generation_config,
            )
            engines = [restarting, steady, sglang]
            weir = lasting.enter_context(gateway(tokenweir, engines, config, top="anonymous = true"))
        stop_arm = urllib.request.Request(f"{weir.admin}/api/experiments/ended/arms/bad/stop", method="POST")
        urllib.request.urlopen(stop_arm, timeout=60).close()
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

    for file in ROOT.glob("config/grafana/*.json"):
        for query in within(json.loads(file.read_text())):
            yield re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)


def recording_queries(server):
    for rule in server.rules():
        if rule["type"] == "recording":
            yield from (rule["query"], rule["name"])


def alert_queries(server):
    for rule in server.rules():
        if rule["type"] == "alerting":
            yield from selectors(rule["query"]) if rule["name"] in CANNOT_FIRE_HERE else [rule["query"]]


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

    parts = {part for query in queries for part in [query, *selectors(query)]}
    return sorted(part for part in parts if not has_data(part))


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
    alerts = {rule["name"] for rule in troubled[0].rules() if rule["type"] == "alerting"}
    cases = RULE_TESTS.read_text()
    assert alerts == set(re.findall(r"alertname: (\w+)\n +exp_alerts:\n +- ", cases))
    assert alerts == set(re.findall(r"alertname: (\w+), exp_alerts: \[\]", cases))
