"""vLLM's own scheduler, which also records each request's priority. The worker never sees that."""

import json
import os

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class RecordingScheduler(Scheduler):
    def add_request(self, request: Request) -> None:
        if path := os.environ.get("TORCH_CPU_RECORD"):
            with open(f"{path}.priorities", "a") as log:
                log.write(json.dumps({"priority": request.priority}) + "\n")
        super().add_request(request)
