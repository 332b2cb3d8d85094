"""A real kube-apiserver and its etcd on loopback.

It validates, admits, authorizes and serves watches. No controller and no kubelet runs, so tests write
EndpointSlices themselves, and `pod.py` runs what a Deployment describes.
"""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from engine import fail
from gateway import PATIENCE_SECONDS, Json, eventually
from programs import attempt, output, succeeded, tool
from servers import Server, free_ports, running


class Cluster:
    def __init__(self, folder: Path, etcd: str, port: int, servers: contextlib.ExitStack) -> None:
        self.folder, self.etcd, self.port, self.servers = folder, etcd, port, servers
        self.url = f"https://127.0.0.1:{port}"
        self.authority = folder / "certificates/apiserver.crt"
        self.token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        output(tool("openssl"), "genrsa", "-out", folder / "accounts.key", "2048")
        self.admin = self.write_kubeconfig(folder / "admin.kubeconfig", self.token, "default")
        self.api_server = self.start()

    def kubectl(
        self, *args: str, stdin: str = "", user: Path | None = None
    ) -> subprocess.CompletedProcess[str]:
        """`user` is a kubeconfig."""
        return attempt(tool("kubectl"), "--kubeconfig", user or self.admin, *args, stdin=stdin)

    def api(self, method: str, path: str, body: Json | None = None) -> Json:
        """As the administrator, and without kubectl's start-up time. A PATCH is an apply."""
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        query = "?fieldManager=tests" if method == "PATCH" else ""
        headers = {"authorization": f"Bearer {self.token}", "content-type": kind}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path + query, data, headers, method=method)
        trust = ssl.create_default_context(cafile=self.authority)
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS, context=trust) as reply:
            return json.load(reply)

    def get(self, namespace: str, kind: str, name: str) -> Json:
        return json.loads(succeeded(self.kubectl("get", kind, name, "-n", namespace, "-o", "json")))

    def namespace(self, name: str) -> str:
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ["enforce", "warn"]}
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name

    def account(self, namespace: str, name: str, folder: Path) -> Path:
        """A kubeconfig with what a pod of that ServiceAccount is given: a token and its namespace."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        token = self.api("POST", path, {"spec": {}})["status"]["token"]
        return self.write_kubeconfig(folder / f"{name}.kubeconfig", token, namespace)

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        self.api_server.kill()
        try:
            yield
        finally:
            self.api_server = self.start()

    def start(self) -> Server:
        flags = {
            "etcd-servers": self.etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            # It would refuse to publish a loopback address as its own endpoint.
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "cert-dir": self.authority.parent,
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-cluster-ip-range": "10.96.0.0/16",
        }
        command = [tool("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
        server = self.servers.enter_context(running(command, self.folder))
        # Asked politely, it waits a minute for open watches.
        self.servers.callback(server.kill)

        def ready() -> bool:
            if server.process.poll() is not None:
                fail("kube-apiserver ended", server.log)
            return self.kubectl("get", "--raw", "/readyz").returncode == 0

        server.says("Serving securely")
        eventually(ready)
        return server

    def write_kubeconfig(self, path: Path, token: str, namespace: str) -> Path:
        server = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path


@contextlib.contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    port, *others = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{other}" for other in others)
    command = [tool("etcd"), f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    command += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    command += [f"--initial-cluster=default={peers}"]
    with contextlib.ExitStack() as servers:
        servers.enter_context(running(command, folder)).says("ready to serve client requests")
        yield Cluster(folder, clients, port, servers)
