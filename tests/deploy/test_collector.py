"""A real OpenTelemetry collector, Rotel, takes the gateway's spans and audit lines."""

import importlib.util
import json
from pathlib import Path

from gateway import eventually
from servers import free_ports, mock, replica, running


def rotel(http_port: int, grpc_port: int) -> list[str | Path]:
    """It prints what it receives, and sends nothing on."""
    package = importlib.util.find_spec("rotel")
    assert package and package.origin, "rotel is missing: run tests/deploy/install.sh"
    return [
        Path(package.origin).with_name("rotel-agent"),
        "start",
        f"--otlp-http-endpoint=127.0.0.1:{http_port}",
        f"--otlp-grpc-endpoint=127.0.0.1:{grpc_port}",
        "--exporter=blackhole",
        "--debug-log=traces",
        "--debug-log=logs",
        "--debug-log-verbosity=detailed",
    ]


def test_the_standard_variables_reach_a_collector_and_its_absence_is_a_finding(
    tokenweir: Path, tmp_path: Path
) -> None:
    http_port, grpc_port = free_ports(2)
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{http_port}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_SERVICE_NAME": "front-door",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with mock(tokenweir, tmp_path) as engine:
        serve = [tokenweir, "serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--backend", engine.url]
        with replica(serve, tmp_path, variables) as gateway:
            gateway.chat().close()
            eventually(lambda: set(gateway.findings()) == {"traces_failing", "audit_export_failing"})

            with running(rotel(http_port, grpc_port), tmp_path) as collector:
                # The audit lines have waited for the collector.
                collector.says('"type":"start"')
                with gateway.chat(temperature=0.25) as reply:
                    reply.read()
                    request = reply.headers["x-tokenweir-id"]
                line = collector.says(rf'\{{"v":1[^\n]*"id":"{request}"[^\n]*\}}')[0]
                record = json.loads(line)
                collector.says(r"gen_ai\.request\.temperature[^\n]*0\.25")
                collector.says(rf"(?m)^\s*ID\s*: {record['span_id']}")
                collector.says(rf"Trace ID\s*: {record['trace_id']}")
                collector.says(r"service\.name[^\n]*front-door")
                eventually(lambda: gateway.findings() == {})
