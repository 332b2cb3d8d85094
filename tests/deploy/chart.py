"""Renders and installs the chart. Every release is named `tokenweir`, and so are its objects."""

import json
import subprocess
from pathlib import Path
from typing import Any

import yaml

from cluster import Cluster
from gateway import Json
from programs import ROOT, attempt, succeeded, tool

CHART = ROOT / "deploy/helm/tokenweir"
NAME = "tokenweir"
POOL = '[pools.p]\nkubernetes = { service = "vllm" }\n'
REQUIRED = {"image": {"repository": "registry.invalid/tokenweir"}, "config": POOL}


def helm(*args: str | Path, **values: Any) -> subprocess.CompletedProcess[str]:
    return attempt(tool("helm"), *args, "--values", "-", stdin=json.dumps(REQUIRED | values))


def render(chart: Path = CHART, **values: Any) -> dict[str, Json]:
    """The objects, by `Kind/name`."""
    documents = yaml.safe_load_all(succeeded(helm("template", NAME, chart, **values)))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in documents if each}


def install(cluster: Cluster, namespace: str, **values: Any) -> str:
    """Installs or upgrades, and returns the notes."""
    where = ["--kubeconfig", cluster.admin, "--namespace", namespace]
    ran = helm("upgrade", "--install", NAME, CHART, *where, **values)
    notes = succeeded(ran)
    # Of a Deployment that breaks the pod security level, or of an unknown field, the server only warns.
    assert "Warning" not in ran.stderr, ran.stderr
    return notes
