"""The binary under test, and one Kubernetes API server, started on first use."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import pytest

from cluster import Cluster, running_cluster
from programs import TARGET


@pytest.fixture(scope="session")
def tokenweir() -> Path:
    binary = TARGET / "debug/tokenweir"
    if not binary.is_file():
        pytest.fail(f"{binary} is missing: run cargo build", pytrace=False)
    return binary


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """No test may find the developer's own cluster, Docker engine or Helm plugins."""
    folder = tmp_path_factory.mktemp("settings")
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("HELM_", "KUBE", "DOCKER_", "COMPOSE_"))
        ]:
            patch.delenv(name)
        for name in [
            "HELM_CACHE_HOME",
            "HELM_CONFIG_HOME",
            "HELM_DATA_HOME",
            "KUBECACHEDIR",
            "DOCKER_CONFIG",
        ]:
            patch.setenv(name, str(folder / name))
        patch.setenv("KUBECONFIG", str(folder / "no-cluster"))
        patch.setenv("DOCKER_HOST", f"unix://{folder}/no-engine")
        yield


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster: Cluster) -> str:
    """A new one, at the pod security level `restricted`."""
    return cluster.namespace(f"test-{secrets.token_hex(4)}")


@pytest.fixture(scope="session", autouse=True)
def no_measurements() -> Iterator[None]:
    """Most tests count what an engine gets. Those about measuring say `measure = true`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENWEIR_MEASURE", "false")
        yield
