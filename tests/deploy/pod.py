"""Stands in for the kubelet: runs the installed Deployment's container as a process.

Its arguments, environment, files and credentials come from the API server. Three things differ from a
pod: mount paths get a prefix, the ports are free ones on loopback, and the ServiceAccount's token
comes in a kubeconfig.
"""

import base64
import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from chart import NAME
from cluster import Cluster
from gateway import Json
from servers import Replica, replica


class Pod:
    def __init__(self, cluster: Cluster, namespace: str, node: Path) -> None:
        """Pods with the same `node` folder share their claims."""
        self.cluster, self.namespace, self.node = cluster, namespace, node
        self.root = Path(tempfile.mkdtemp(dir=node, prefix="pod-"))
        self.spec = cluster.get(namespace, "deployment", NAME)["spec"]["template"]["spec"]
        [self.container] = self.spec["containers"]
        self.mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        self.sync()

    @contextlib.contextmanager
    def running(self, tokenweir: Path) -> Iterator[Replica]:
        args = [
            re.sub(r"=0\.0\.0\.0:\d+$", "=127.0.0.1:0", self.moved(arg)) for arg in self.container["args"]
        ]
        token = self.path("/run/tokenweir/admin/token").read_text()
        with replica([tokenweir, *args], self.root, self.environment(), token) as gateway:
            yield gateway

    def sync(self) -> None:
        """Brings the volumes up to date."""
        for volume in self.spec["volumes"]:
            folder = self.path(self.mounts[volume["name"]])
            if claim := volume.get("persistentVolumeClaim"):
                self.bind(folder, claim["claimName"])
                continue
            folder.mkdir(parents=True, exist_ok=True)
            if source := volume.get("configMap"):
                data = self.read("configmaps", source["name"])["data"]
                project(folder, {name: self.moved(text) for name, text in data.items()})
            elif source := volume.get("secret"):
                data = self.secret(source["secretName"])
                items = source.get("items") or [{"key": key, "path": key} for key in data]
                project(folder, {item["path"]: data[item["key"]] for item in items})

    def environment(self) -> dict[str, str]:
        variables = {}
        for variable in self.container["env"]:
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            value = self.secret(source["name"])[source["key"]] if source else variable["value"]
            variables[variable["name"]] = value
        if self.spec["automountServiceAccountToken"]:
            account = self.cluster.account(self.namespace, self.spec["serviceAccountName"], self.root)
            variables["KUBECONFIG"] = str(account)
        return variables

    def path(self, inside: str) -> Path:
        return self.root / inside.lstrip("/")

    def moved(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self.mounts.values())), lambda m: str(self.path(m[0])), text)

    def bind(self, folder: Path, claim: str) -> None:
        volume = self.node / self.read("persistentvolumeclaims", claim)["metadata"]["uid"]
        volume.mkdir(exist_ok=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not folder.is_symlink():
            folder.symlink_to(volume)

    def secret(self, name: str) -> dict[str, str]:
        data = self.read("secrets", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def read(self, resource: str, name: str) -> Json:
        return self.cluster.api("GET", f"/api/v1/namespaces/{self.namespace}/{resource}/{name}")


def project(folder: Path, files: dict[str, str]) -> None:
    """As the kubelet does: each file is a link through `..data`, which is swapped in one step."""
    data, new = folder / "..data", Path(tempfile.mkdtemp(dir=folder, prefix=".."))
    old = data.resolve() if data.exists() else None
    for name, text in files.items():
        (new / name).write_text(text)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").replace(data)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)
