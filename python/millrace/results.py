"""What a pipeline hands back: Python's copies of the C++ structs of these names."""

from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any, Literal

from . import _C


@dataclass(frozen=True)
class Result:
    """What the last stage made of one batch."""

    index: int
    #: As the model returns it, on the CPU. None under `keep_outputs=False`.
    output: Any
    #: The batch's mean loss; NaN if none was computed.
    loss: float
    outcome: Literal["trained", "predicted", "skipped"]
    #: The sum of `metric` over the batch; NaN if there is none.
    metric: float


@dataclass(frozen=True)
class StageStats:
    busy_seconds: float
    waiting_seconds: float
    replays: int
    graph_obstacle: str
    captures: int
    compiled_passes: int
    compile_obstacle: str


@dataclass(frozen=True)
class Stats:
    pushed: int
    completed: int
    steps: int
    skipped: int
    lr: float
    stages: list[StageStats]


@dataclass
class Plan:
    """Where a model is cut and where the chunks run. `print` shows it as a table."""

    #: How many layers each chunk has, in order.
    balance: list[int] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    chunks: int = 1
    channels_last: bool = False
    layers: list[str] = field(default_factory=list)
    #: The predicted time of each chunk for one batch.
    seconds: list[float] = field(default_factory=list)
    #: How many parameters each layer has.
    parameters: list[int] = field(default_factory=list)
    schedule: str = ""
    recompute: bool = False
    step_seconds: float = 0
    advised_microbatches: int = 0
    replicas: int = 1
    peer_copies: bool = False
    v_shaped: bool = False

    @property
    def stages(self) -> int:
        return len(self.balance) // self.chunks

    def to_json(self) -> str:
        """The text of a `plan.json`, which the programs read too."""
        return self._to_native().to_json()

    @staticmethod
    def from_json(text: str) -> "Plan":
        return Plan._from_native(_C.Plan.from_json(text))

    def __str__(self) -> str:
        rows = [("chunk", "device", "layers", "first", "last", "parameters", "ms")]
        for chunk, end in enumerate(accumulate(self.balance)):
            start = end - self.balance[chunk]
            names = self.layers[start:end] or [""]
            rows.append(
                (
                    str(chunk),
                    self.devices[self._stage_of(chunk)] if self.devices else "",
                    str(end - start),
                    names[0],
                    names[-1],
                    f"{sum(self.parameters[start:end]):,}" if self.parameters else "",
                    f"{1000 * self.seconds[chunk]:,.1f}" if self.seconds else "",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _stage_of(self, chunk: int) -> int:
        goes_back = self.v_shaped and chunk >= self.stages
        return 2 * self.stages - 1 - chunk if goes_back else chunk % self.stages

    def _to_native(self) -> _C.Plan:
        native = _C.Plan()
        for each in fields(self):
            setattr(native, each.name, getattr(self, each.name))
        return native

    @staticmethod
    def _from_native(native: _C.Plan) -> "Plan":
        return Plan(**{each.name: getattr(native, each.name) for each in fields(Plan)})


@dataclass(frozen=True)
class Checkpoint:
    #: The number of training batches so far, which says where to go on in the data.
    steps: int
    plan: Plan
    notes: str
