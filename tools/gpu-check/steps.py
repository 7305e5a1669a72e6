"""The steps of the check, the most telling first."""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from host import Host, StepError

HERE = Path(__file__).parent
# 3,126 steps are two epochs of CIFAR-10, also where only a slice of it is at hand.
MAIN_JOB = (
    "--stages 4 --batch-size 32 --lr 0.002 --lr-schedule linear --normalize --steps 3126"
    " --devices cuda --cuda-graphs on"
)
# Chance is 0.1.
LEAST_ACCURACY = 0.4
FRAMES = "--model resnet50 --resolution 224 --cuda-graphs on --cudnn-benchmark on --seconds 2"


class Row(NamedTuple):
    title: str
    result: str
    verdict: str = "passed"


@dataclass(frozen=True)
class Step:
    name: str
    title: str
    seconds: float
    run: Callable[[Host, str], Iterator[Row]]
    gpus: int = 1


def _ratio(title: str, ours: float, theirs: float, target: float) -> Row:
    """A missed target is a finding, and no failure of the check."""
    verdict = f"{target:.3g}×: {'met' if ours >= target * theirs else 'missed'}"
    return Row(title, f"{ours / theirs:.2f}× ({ours:,.0f} and {theirs:,.0f} samples/s)", verdict)


def _train(host: Host, model: str) -> list[dict[str, Any]]:
    data = os.environ.get("MILLRACE_DATA")
    flags = ["--data", str(Path(data).resolve())] if data else []
    runs = host.summaries("millrace-compare", f"--model {model} {MAIN_JOB}", *flags)
    for run in runs:
        if any(stage["graph_captures"] != 1 for stage in run["per_stage"]):
            raise StepError(f"{run['schedule']} did not capture its graphs exactly once")
        if run["test_accuracy"] < LEAST_ACCURACY:
            raise StepError(f"{run['schedule']} reached only {run['test_accuracy']:.1%}")
    return runs


def _describe(runs: list[dict[str, Any]]) -> str:
    form = "`{schedule}` {test_accuracy:.1%} at {samples_per_second:,.0f} samples/s"
    return "; ".join(form.format_map(run) for run in runs)


def _rates_of_peers(host: Host, workload: str, *peers: str) -> dict[str, float]:
    output = host.run(sys.executable, "-m", "bench.peers.alone", workload, *peers)
    rates: dict[str, float] = json.loads(output.splitlines()[-1])
    return rates


def _rates_by_stages(host: Host, flags: str) -> list[float]:
    runs = host.summaries("millrace-speedup", f"{FRAMES} {flags}")
    if not all(run["cuda_graphs"] for run in runs):
        raise StepError("a stage ran without graphs")
    return [run["samples_per_second"] for run in runs]


def main_job(host: Host, title: str) -> Iterator[Row]:
    yield Row(title, _describe(_train(host, "convnet")))


def deeper_job(host: Host, title: str) -> Iterator[Row]:
    runs = _train(host, "resnet20")
    yield Row(title, _describe(runs))
    eager = _rates_of_peers(host, "resnet20-b32", "eager")["eager"]
    yield _ratio("… `online` against eager PyTorch", runs[-1]["samples_per_second"], eager, 3)


def single_frames(host: Host, title: str) -> Iterator[Row]:
    one, four = _rates_by_stages(host, "--batch-size 1 --devices cuda:0 --stages 1,4")
    yield _ratio(f"{title}: four stages on one GPU against one", four, one, 1.5)
    peers = _rates_of_peers(host, "resnet50-b1-224px", "eager", "cuda-graphs")
    yield _ratio("… against eager PyTorch", four, peers["eager"], 3)
    yield _ratio("… against PyTorch under CUDA graphs", four, peers["cuda-graphs"], 1)


def scaling(host: Host, title: str) -> Iterator[Row]:
    gpus = len(host.cards)
    one, many = _rates_by_stages(host, f"--batch-size 32 --devices cuda --stages 1,{gpus}")
    yield _ratio(title, many, one, 0.9 * gpus)


def tests(pattern: str, host: Host, title: str) -> Iterator[Row]:
    output = host.run(host.binaries / "millrace-gpu-tests", f"--gtest_filter={pattern}")
    if "[  SKIPPED ]" in output:
        raise StepError("a test skipped itself, although its GPUs are here")
    yield Row(title, f"{len(re.findall(r'^.       OK .', output, re.MULTILINE))} cases")


def two_processes(host: Host, title: str) -> Iterator[Row]:
    program = host.binaries / "millrace-compare"
    output = host.run(
        sys.executable, HERE / "two_processes.py", program, "cuda", str(len(host.cards))
    )
    yield Row(title, f"{output.count(' equals ')} runs equal one process")


def model_file(is_exported: bool, host: Host, title: str) -> Iterator[Row]:
    folder = host.binaries.parent / "exported"
    if is_exported and not folder.is_dir():
        yield Row(title, "", "skipped: the Python package was not built")
        return
    command: list[str | Path] = [HERE / "model_files.py", host.binaries / "millrace-train", "cuda"]
    host.run(sys.executable, *command, *[folder] * is_exported)
    yield Row(title, "equals the CPU, with and without graphs")


def all_steps() -> list[Step]:
    """Each is sure to get its seconds, which add up to less than 8 minutes."""

    def over(link: str, title: str, seconds: float, needs: int = 1) -> Step:
        run = functools.partial(tests, f"Links/*/{link}")
        return Step(link, f"Tests over {title}", seconds, run, needs)

    return [
        Step("main", "Main job, `convnet`", 35, main_job),
        over("events", "events", 20),
        Step("layers", "Tests of layers", 25, functools.partial(tests, "GpuLayers.*")),
        over("nccl_between_gpus", "NCCL between GPUs", 40, needs=2),
        Step("processes", "Two processes over NCCL", 55, two_processes),
        Step("frames", "`resnet50`, 224×224, batch 1", 75, single_frames),
        Step("resnet20", "Main job, `resnet20`", 60, deeper_job),
        Step("scaling", "`resnet50`, batch 32: a stage a GPU against one", 45, scaling, gpus=2),
        over("copies_between_gpus", "copies between GPUs", 25, needs=2),
        over("nccl_on_one_gpu", "NCCL on one GPU", 20),
        over("copies_on_one_gpu", "copies on one GPU", 15),
        over("cpu_and_gpu", "CPU and GPU stages", 15),
        Step("exported", "An exported transformer", 15, functools.partial(model_file, True)),
        Step("torchscript", "TorchScript", 25, functools.partial(model_file, False)),
    ]
