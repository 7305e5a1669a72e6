"""millrace as a contender: one run of millrace-speedup a turn."""

import json
import os
import shlex
import socket
import subprocess
import tempfile
from pathlib import Path

from .contender import Failure, Settings, Venue, last_lines
from .workloads import IN_THREADS, WIDTH, Workload


def _places(ranks: int) -> list[dict[str, str]]:
    """What torchrun would tell each process, without the seconds that it takes to start."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [job | {"RANK": str(rank)} for rank in range(ranks)]


class Millrace:
    """Its warm-up profiles the model and adds the `plan` to the settings, unless they have one."""

    def __init__(self, name: str, workload: Workload, settings: Settings, venue: Venue) -> None:
        self.settings = dict(settings)
        self._schedule = IN_THREADS.get(name, name).removeprefix("millrace-")
        self._ranks = WIDTH if name in IN_THREADS else 1
        self._workload = workload
        self._venue = venue
        self._processes: list[subprocess.Popen[str]] = []

    def warm_up(self) -> None:
        """Only plans. The program warms itself up in every turn."""
        if "plan" not in self.settings:
            self.rate(0.01)

    def rate(self, seconds: float) -> float:
        with tempfile.TemporaryDirectory(prefix="millrace-turn-") as scratch:
            out, plan = Path(scratch, "out"), Path(scratch, "plan.json")
            flags = self._flags() | {"seconds": seconds, "out": out}
            if "plan" in self.settings:
                plan.write_text(json.dumps(self.settings["plan"]))
                flags["plan"] = plan
            self._run([word for flag, value in flags.items() for word in (f"--{flag}", str(value))])
            (run,) = json.loads((out / "summary.json").read_text())["runs"]
        self.settings.setdefault("plan", run["plan"])
        self.settings["cuda_graphs"] = run["cuda_graphs"]
        return float(run["samples_per_second"])

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes if process.returncode is None]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _flags(self) -> dict[str, object]:
        flags: dict[str, object] = {
            "model": self._workload.model,
            "batch-size": self._workload.batch_size,
            "resolution": self._workload.resolution,
            "schedule": self._schedule,
            "stages": self.settings["stages"],
        }
        if "microbatches" in self.settings:
            flags["microbatches"] = self.settings["microbatches"]
        elif self._schedule == "online":
            # Batch norm then computes what it does in the fastest peers.
            flags["microbatches"] = 1
        if not self._venue.gpus:
            return flags | {"devices": "cpu", "threads": WIDTH}
        gpus = 1 if self._workload.on_one_gpu else min(self._venue.gpus, WIDTH)
        devices = ",".join(f"cuda:{index}" for index in range(gpus))
        # cuDNN's settings are the peers', and the program keeps its input on the GPU as they do.
        return flags | {"devices": devices, "cuda-graphs": "on", "cudnn-benchmark": "on"}

    def _run(self, flags: list[str]) -> None:
        command = [str(self._venue.speedup_program), *flags]
        self._processes = [
            subprocess.Popen(
                command,
                env=os.environ | place,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            for place in _places(self._ranks)
        ]
        outputs = [process.communicate()[0] for process in self._processes]
        for process in self._processes:
            if status := process.returncode:
                raise Failure(f"{shlex.join(command)} exited with {status}:\n{last_lines(outputs)}")
