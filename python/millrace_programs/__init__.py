"""Starts the five programs. It is no part of `millrace`, which takes seconds to import torch."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    program = Path(__file__).parent.parent / "millrace" / "bin" / f"millrace-{name}"
    os.execv(program, [program.name, *sys.argv[1:]])


balance = partial(_become, "balance")
compare = partial(_become, "compare")
evaluate = partial(_become, "eval")
speedup = partial(_become, "speedup")
train = partial(_become, "train")
