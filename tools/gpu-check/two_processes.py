"""usage: two_processes.py MILLRACE_COMPARE DEVICE GPUS

Trains in two processes and in one, and fails unless the weights agree. It needs no packages.
"""

import array
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FLAGS = (
    "--model lenet --dtype float64 --optimizer sgd --lr 0.05 --batch-size 16 --samples 160"
    " --test-samples 64 --threads 1 --timeout 30"
)
RUNS = {
    "stages": "--schedule online,partime,1f1b,zero-bubble --stages 2 --balance equal"
    " --cuda-graphs on",
    "chunks": "--schedule interleaved --stages 2 --balance equal --cuda-graphs off",
    "replicas": "--schedule 1f1b --stages 1 --replicas 2 --cuda-graphs on",
}
TOLERANCE = 1e-9
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
AS_TWO_HOSTS = {
    "NCCL_NET": "Socket",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}


def run_two(command: list[str], *, share_a_gpu: bool) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = []
    for rank in "01":
        place = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        place["MASTER_PORT"] = str(port)
        if share_a_gpu:
            place |= AS_TWO_HOSTS | {"NCCL_HOSTID": f"millrace-{rank}"}
        ranks.append(subprocess.Popen(command, env=os.environ | place))
    statuses = [each.wait() for each in ranks]
    if any(statuses):
        sys.exit(f"the ranks exited with {statuses}")


def numbers_in(weights: Path) -> list[float]:
    """Of a safetensors file that holds only float64."""
    data = weights.read_bytes()
    return array.array("d", data[8 + int.from_bytes(data[:8], "little") :]).tolist()


def agree(first: Path, second: Path) -> bool:
    pairs = zip(numbers_in(first), numbers_in(second), strict=True)
    return all(abs(a - b) <= TOLERANCE for a, b in pairs)


def replayed_graphs(run: dict[str, Any]) -> bool:
    return all(stage["graph_replays"] > 0 for stage in run["per_stage"])


def check(program: str, device: str, gpus: int, folder: Path) -> bool:
    verdicts = []
    for name, flags in RUNS.items():
        command = [program, *f"{FLAGS} {flags} --devices {device} --out".split()]
        one, two = folder / name / "one", folder / name / "two"
        subprocess.run([*command, one], check=True, stdout=subprocess.DEVNULL)
        run_two([*command, str(two)], share_a_gpu=gpus == 1)
        for run in json.loads((two / "summary.json").read_text())["runs"][1:]:
            weights = Path(run["schedule"], "model.safetensors")
            verdicts.append(run["processes"] == 2 and agree(one / weights, two / weights))
            verdict = "equals" if verdicts[-1] else "DIFFERS from"
            print(f"{run['schedule']} with two {name} {verdict} one process", flush=True)
            graphed = device != "cpu" and "graphs on" in flags and run["schedule"] != "zero-bubble"
            if graphed and not replayed_graphs(run):
                sys.exit(f"{run['schedule']} with two {name} ran without graphs")
    return all(verdicts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(scratch)))
