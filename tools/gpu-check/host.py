"""Runs the commands of a step, within its time limit."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class StepError(Exception):
    """Its message is a few words for the table. The command's output has been printed."""


@dataclass
class Host:
    binaries: Path
    root: Path
    scratch: Path
    cards: list[str]
    deadline: float = 0

    def run(self, *command: str | Path) -> str:
        """Prints the command's output, and gives it."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            # In a session of its own, so that the processes that it starts end with it.
            process = subprocess.Popen(
                command,
                cwd=self.scratch,
                env=os.environ | {"PYTHONPATH": str(self.root)},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise StepError("out of time") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                log.seek(0)
                output = log.read()
                print(output, end="", flush=True)
        if status:
            raise StepError(f"exit status {status}")
        return output

    def summaries(self, program: str, flags: str, *more: str | Path) -> list[dict[str, Any]]:
        """The runs of a millrace-compare or millrace-speedup."""
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        self.run(self.binaries / program, *flags.split(), *more, "--out", out)
        runs: list[dict[str, Any]] = json.loads((out / "summary.json").read_text())["runs"]
        return runs
