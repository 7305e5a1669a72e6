"""Trains on CPUs or GPUs, then validates the saved weights in a task of its own.

pyflyte run examples/flyte/workflow.py train_and_validate --data DIR --config FILE [--use_gpus]
"""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from flytekit import Resources, conditional, current_context, task, workflow
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

CPU = Resources(cpu="4", mem="8Gi")
GPU = Resources(cpu="8", mem="32Gi", gpu="2")


class Outputs(NamedTuple):
    run: FlyteDirectory
    validation: FlyteFile


def launch(program: str, data: FlyteDirectory, config: FlyteFile, *flags: str | Path) -> Path:
    """Runs a program from PATH, and returns the folder that it wrote."""
    out = Path(tempfile.mkdtemp(dir=current_context().working_directory))
    inputs = ["--data", data.download(), "--config", config.download()]
    subprocess.run([program, *inputs, *flags, "--out", out], check=True)
    return out


# NCCL passes tensors through shared memory, of which a pod has only 64 MiB.
@task(requests=CPU, limits=CPU, shared_memory=True)
def train(data: FlyteDirectory, config: FlyteFile, devices: str) -> FlyteDirectory:
    return FlyteDirectory(str(launch("millrace-train", data, config, "--devices", devices)))


@task(requests=CPU, limits=CPU)
def validate(data: FlyteDirectory, config: FlyteFile, run: FlyteDirectory) -> FlyteFile:
    weights = Path(run.download()) / "model.safetensors"
    out = launch("millrace-eval", data, config, "--devices", "cpu", "--init", weights)
    return FlyteFile(str(out / "summary.json"))


@workflow
def train_and_validate(data: FlyteDirectory, config: FlyteFile, use_gpus: bool = False) -> Outputs:
    # Resources are fixed at registration, so each choice is a node of its own.
    run = (
        conditional("hardware")
        .if_(use_gpus.is_true())  # type: ignore[attr-defined]  # Here it is a promise.
        .then(
            train(data=data, config=config, devices="cuda").with_overrides(requests=GPU, limits=GPU)
        )
        .else_()
        .then(train(data=data, config=config, devices="cpu"))
    )
    return Outputs(run, validate(data=data, config=config, run=run))
