"""A real Prometheus on loopback, which scrapes and evaluates every second."""

import contextlib
import json
import subprocess
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine import CACHE, free_port, stop, wait_until_ready
from gateway import Json, get


@dataclass(frozen=True)
class Prometheus:
    url: str

    def series(self, query: str) -> list[Json]:
        answer = json.loads(get(f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': query})}"))
        return list(answer["data"]["result"])

    def value(self, query: str) -> float | None:
        """That of the first series."""
        return next((float(series["value"][1]) for series in self.series(query)), None)

    def rules(self) -> list[Json]:
        groups = json.loads(get(f"{self.url}/api/v1/rules"))["data"]["groups"]
        return [rule for group in groups for rule in group["rules"]]


@contextlib.contextmanager
def prometheus(urls: Sequence[str], folder: Path, rules: Sequence[Path] = ()) -> Iterator[Prometheus]:
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    targets = [url.removeprefix("http://") for url in urls]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(file) for file in rules],
        "scrape_configs": [{"job_name": "tokenweir", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    command = [str(CACHE / "prometheus/bin/prometheus"), f"--web.listen-address={address}"]
    with log.open("wb") as out:
        process = subprocess.Popen(command, cwd=folder, stderr=out, process_group=0)
    try:
        wait_until_ready(process, f"http://{address}/-/ready", log)
        yield Prometheus(f"http://{address}")
    finally:
        stop(process)
