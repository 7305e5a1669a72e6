"""Pipeline-parallel training for any PyTorch model. Start from `Pipeline`."""

import torch

from ._build import TORCH_VERSION, VERSION

# libtorch has no stable ABI for autograd, so any other release would crash or compute wrongly.
if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
    raise ImportError(
        f"this millrace was built for torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed; run `pip install torch=={TORCH_VERSION}`"
    )

try:
    from ._C import rank, rank_count
except ImportError as error:
    raise ImportError(
        f"this millrace does not load with torch {torch.__version__}, which may be built for "
        "another CUDA; build it against that one, with `pip install --no-build-isolation`"
    ) from error
from .errors import (
    DoesNotFit,
    Error,
    InvalidArgument,
    NonFiniteLoss,
    NonFiniteState,
    OutOfMemory,
    RankLost,
    StageError,
)
from .files import export
from .pipeline import Pipeline, balance
from .results import Checkpoint, Plan, Result, StageStats, Stats

__version__ = VERSION
__all__ = [
    "Checkpoint",
    "DoesNotFit",
    "Error",
    "InvalidArgument",
    "NonFiniteLoss",
    "NonFiniteState",
    "OutOfMemory",
    "Pipeline",
    "Plan",
    "RankLost",
    "Result",
    "StageError",
    "StageStats",
    "Stats",
    "balance",
    "export",
    "rank",
    "rank_count",
]
