"""The compose files, as far as they can be tested without a Docker engine."""

import contextlib
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

from engine import wait_until_ready
from gateway import eventually
from programs import ROOT, output, tool
from prometheus import Prometheus
from servers import free_ports, replica, running

FILES = sorted((ROOT / "docker").glob("compose.*.yml"))


def services(file):
    """As Compose understands them."""
    return json.loads(output(tool("docker-compose"), "--file", file, "config", "--format", "json"))[
        "services"
    ]


def binds(service):
    """The mounted files and folders, by their path in the container."""
    mounts = service.get("volumes", [])
    return {mount["target"]: Path(mount["source"]) for mount in mounts if mount["type"] == "bind"}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_it_is_valid_mounts_what_exists_and_publishes_only_on_loopback(tokenweir, file):
    every = services(file)
    for service in every.values():
        assert all(source.exists() for source in binds(service).values())
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    assert {name for name, service in every.items() if "ports" in service} == {
        "gateway",
        "prometheus",
        "grafana",
    }
    build = every["gateway"]["build"]
    assert Path(build["context"], build["dockerfile"]) == ROOT / "docker/Dockerfile"
    config = binds(every["gateway"])["/etc/tokenweir"] / "gateway.toml"
    output(tokenweir, "check", "--config", config)
    # The gateway cannot see that its port is published on loopback, where any web page could reach it.
    assert tomllib.loads(config.read_text())["origins"] == []


def test_grafana_is_given_the_dashboard_and_prometheus():
    every = services(ROOT / "docker/compose.demo.yml")
    mounts = binds(every["grafana"])
    sources, dashboards = (
        yaml.safe_load(mounts[f"/etc/grafana/provisioning/{kind}/tokenweir.yml"].read_text())
        for kind in ["datasources", "dashboards"]
    )
    assert (
        sources["datasources"][0]["url"] == f"http://prometheus:{every['prometheus']['ports'][0]['target']}"
    )
    assert mounts[dashboards["providers"][0]["options"]["path"]] == ROOT / "config/grafana"


def test_the_demos_commands_give_prometheus_a_hit_ratio(tokenweir, tmp_path):
    """Each service but Grafana runs as a process, with loopback ports and folders of its own."""
    every = services(ROOT / "docker/compose.demo.yml")
    names = ["engine-1:8000", "engine-2:8000", "gateway:8080", "gateway:8081", "prometheus:9090"]
    addresses = {name: f"127.0.0.1:{port}" for name, port in zip(names, free_ports(len(names)), strict=True)}

    def lay_out(name):
        """The service's arguments and its folder."""
        service, root = every[name], tmp_path / name
        root.mkdir()
        moves = addresses | {
            mount["target"]: f"{root}{mount['target']}" for mount in service.get("volumes", [])
        }

        def moved(text):
            text = text.replace("0.0.0.0:", f"{name}:")
            pattern = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
            return re.sub(pattern, lambda found: moves[found[0]], text)

        for target, source in binds(service).items():
            for file in source.iterdir() if source.is_dir() else [source]:
                copy = Path(moves[target], file.relative_to(source))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(moved(file.read_text()))
        return [moved(arg) for arg in service["entrypoint"] or service["command"]], root

    assert shutil.which("curl"), "curl is missing: put it on PATH"
    with contextlib.ExitStack() as servers:
        # The gateway first, since Compose does not wait for the engines to listen.
        args, root = lay_out("gateway")
        gateway = servers.enter_context(replica([tokenweir, *args], root))
        for name in ["engine-1", "engine-2"]:
            args, root = lay_out(name)
            servers.enter_context(running([tokenweir, *args], root))
        servers.enter_context(running(*lay_out("traffic")))
        args, root = lay_out("prometheus")
        address = addresses["prometheus:9090"]
        server = servers.enter_context(
            running([tool("prometheus"), *args, f"--web.listen-address={address}"], root)
        )
        wait_until_ready(server.process, f"http://{address}/-/ready", server.log)

        prometheus = Prometheus(f"http://{address}")
        hits, queries = (f"sum(backend:tokenweir_prefix_cache_{each}:rate5m)" for each in ["hits", "queries"])
        eventually(lambda: prometheus.value(f"{hits} / {queries} > 0.3"))
        eventually(lambda: len(prometheus.series("tokenweir_arm_requests_total > 0")) == 2)
        assert "TokenweirAuditGap" in {rule["name"] for rule in prometheus.rules()}
        assert gateway.findings() == {}
