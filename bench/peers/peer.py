"""A contender in Python: its worker processes, which stay alive between turns."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, cast

from .contender import Failure, Settings, Venue, last_lines
from .results import Arithmetic
from .workloads import DDP, PIPELINING, WIDTH, Workload

_MEBIBYTE = 1 << 20
# What experiments/cli/allocator.h does for millrace's programs.
_KEEP_FREED_MEMORY = (
    f"glibc.malloc.mmap_threshold={32 * _MEBIBYTE}"
    f":glibc.malloc.trim_threshold={2**31 - 1}"
    f":glibc.malloc.top_pad={64 * _MEBIBYTE}"
    ":glibc.malloc.mxfast=0"
)
MALLOC_TUNABLES = {
    "keep": _KEEP_FREED_MEMORY,
    "keep-huge-pages": f"{_KEEP_FREED_MEMORY}:glibc.malloc.hugetlb=1",
    "default": "",
}


def environment_for(settings: Settings, venue: Venue) -> dict[str, str]:
    package = venue.speedup_program.parent.parent / "python"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).resolve().parents[2], package))),
        "GLIBC_TUNABLES": MALLOC_TUNABLES[settings.get("malloc", "default")],
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_CACHE_DIR": str(venue.cache / "inductor"),
    }
    if settings.get("pinned") and settings["threads"] > 1:
        environment["OMP_PROC_BIND"] = "true"
    return environment


def _command(module: str, **request: object) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.{module}", json.dumps(request)]


def _ask(module: str, workload: Workload, settings: Settings, venue: Venue) -> Any:
    command = _command(module, workload=workload.name, settings=settings, device=venue.device)
    result = subprocess.run(
        command, env=environment_for(settings, venue), capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise Failure(f"could not profile {workload.name}:\n{last_lines([result.stderr])}")
    return json.loads(result.stdout)


def measure_cuts(workload: Workload, settings: Settings, venue: Venue) -> list[str]:
    """The cuts that come nearest to balancing two stages."""
    return cast(list[str], _ask("cut", workload, settings, venue))


def measure_arithmetic(workload: Workload, venue: Venue) -> Arithmetic:
    operations, rate = _ask("arithmetic", workload, {}, venue)
    return Arithmetic(operations_a_sample=operations, operations_a_second=rate)


class Peer:
    def __init__(self, name: str, workload: Workload, settings: Settings, venue: Venue) -> None:
        self.settings = settings
        self._name = name
        self._workload = workload
        self._seconds_a_step: float | None = None
        self._has_started = False
        self._scratch = tempfile.TemporaryDirectory(prefix="millrace-peer-")
        ranks = WIDTH if name in (DDP, PIPELINING) else 1
        self._logs = [Path(self._scratch.name, f"rank{rank}.log") for rank in range(ranks)]
        self._workers = [self._start_worker(rank, venue) for rank in range(ranks)]

    def await_start(self) -> None:
        """Until it has built its network. It takes no step before `warm_up`."""
        if not self._has_started:
            self._slowest_reply()
            self._has_started = True

    def warm_up(self) -> None:
        if self._seconds_a_step is None:
            self.await_start()
            self._tell("warm up")
            self._seconds_a_step = self._slowest_reply()

    def rate(self, seconds: float) -> float:
        # Untimed, to refill the caches that the others have used since the last turn.
        if steps := self._steps_in(seconds / 20):
            self._train(steps)
        total_steps, elapsed = 0, 0.0
        while elapsed < 0.8 * seconds:
            steps = max(1, self._steps_in(seconds - elapsed))
            elapsed += self._train(steps)
            total_steps += steps
        return total_steps * self._workload.batch_size / elapsed

    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
            with contextlib.suppress(BrokenPipeError), worker:
                pass  # Leaving the block closes its pipes and reaps it.
        self._scratch.cleanup()

    def _start_worker(self, rank: int, venue: Venue) -> subprocess.Popen[str]:
        command = _command(
            "worker",
            peer=self._name,
            workload=self._workload.name,
            settings=self.settings,
            device=venue.device,
            rank=rank,
            ranks=len(self._logs),
            rendezvous=str(Path(self._scratch.name, "rendezvous")),
        )
        with self._logs[rank].open("w") as log:
            return subprocess.Popen(
                command,
                env=environment_for(self.settings, venue),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def _steps_in(self, seconds: float) -> int:
        assert self._seconds_a_step, "warm_up() comes first"
        return round(seconds / self._seconds_a_step)

    def _tell(self, order: object) -> None:
        for worker in self._workers:
            with contextlib.suppress(BrokenPipeError):  # The missing reply reports it.
                print(order, file=worker.stdin, flush=True)

    def _train(self, steps: int) -> float:
        self._tell(steps)
        seconds = self._slowest_reply()
        self._seconds_a_step = seconds / steps
        return seconds

    def _slowest_reply(self) -> float:
        # All at once, because the rank that outlives a failed one may wait for it forever.
        silent = [cast(IO[str], worker.stdout) for worker in self._workers]
        replies = []
        while silent:
            for pipe in select.select(silent, [], [])[0]:
                if not (line := pipe.readline()):
                    output = last_lines(log.read_text(errors="replace") for log in self._logs)
                    raise Failure(f"{self._name} failed on {self._workload.name}:\n{output}")
                replies.append(float(line))
                silent.remove(pipe)
        return max(replies)
