"""What is timed, who takes part, and the ratios that millrace aims for."""

from dataclasses import dataclass

CLASSES = 10
GPT2_VOCABULARY = 50257
# The stages of a pipeline, the replicas of DDP, and the cores of a comparison on the CPU.
WIDTH = 2

ONLINE = "millrace-online"
ONE_F_ONE_B = "millrace-1f1b"
# The same, with a process for each stage.
ONLINE_PROCESSES = "millrace-online-processes"
ONE_F_ONE_B_PROCESSES = "millrace-1f1b-processes"
# `online` on torchvision's or transformers' own model, through the Python package.
PYTHON = "millrace-python"
EAGER = "eager"
COMPILED = "compile"
GRAPHED = "cuda-graphs"
DDP = "ddp"
PIPELINING = "pipelining"

IN_THREADS = {ONLINE_PROCESSES: ONLINE, ONE_F_ONE_B_PROCESSES: ONE_F_ONE_B}
OURS = (ONLINE, ONE_F_ONE_B, *IN_THREADS, PYTHON)
PEERS = (EAGER, COMPILED, GRAPHED, DDP, PIPELINING)
FASTEST_PEER = "fastest peer"


@dataclass(frozen=True)
class Target:
    ours: str
    baseline: str
    ratio: float


@dataclass(frozen=True)
class Workload:
    """Training with Adam in float32."""

    model: str
    batch_size: int
    targets: tuple[Target, ...]
    resolution: int = 32
    on_one_gpu: bool = False
    # The length of a language model's rows, or 0 for images.
    tokens: int = 0
    # Otherwise only Python has the model.
    is_built_in: bool = True

    @property
    def name(self) -> str:
        size = "" if self.resolution == 32 else f"-{self.resolution}px"
        return f"{self.model}-b{self.batch_size}{size}"

    @property
    def contenders(self) -> list[str]:
        """millrace runs in several processes, or from Python, only where that has a target."""
        judged = {target.ours for target in self.targets}
        judged |= {ONLINE, ONE_F_ONE_B} if self.is_built_in else set()
        return [*(name for name in OURS if name in judged), *PEERS]

    @property
    def classes(self) -> int:
        return GPT2_VOCABULARY if self.tokens else CLASSES

    @property
    def has_short_steps(self) -> bool:
        """Whether Python and the waking of threads can be much of a step."""
        return self.batch_size <= 16 and not self.tokens

    @property
    def microbatch_counts(self) -> list[int]:
        """The candidates for both 1F1B contenders."""
        fewest_rows = 1 if self.tokens else 4
        return [count for count in (2, 4, 8, 16, 32) if count * fewest_rows <= self.batch_size]


_AGAINST_PIPELINING = Target(ONE_F_ONE_B, PIPELINING, 1.5)
_OF_PROCESSES = (
    *(Target(processes, threads, 0.9) for processes, threads in IN_THREADS.items()),
    Target(ONE_F_ONE_B_PROCESSES, PIPELINING, 1.3),
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("resnet20", 1, (Target(ONLINE, FASTEST_PEER, 5.0),)),
        Workload("lenet", 16, (Target(ONLINE, FASTEST_PEER, 3.5), _AGAINST_PIPELINING)),
        # The README's main job. main_job.py trains it on real data, with the settings found here.
        Workload("convnet", 32, (Target(ONLINE, FASTEST_PEER, 2.5),)),
        Workload("resnet20", 32, _OF_PROCESSES),
        Workload(
            "resnet50",
            32,
            (
                Target(ONLINE, FASTEST_PEER, 3.0),
                _AGAINST_PIPELINING,
                *_OF_PROCESSES,
                Target(PYTHON, ONLINE, 0.9),
            ),
        ),
        Workload("resnet20", 128, (Target(ONLINE, FASTEST_PEER, 1.8), _AGAINST_PIPELINING)),
        Workload(
            "mobilenet_v3_small",
            16,
            (Target(PYTHON, FASTEST_PEER, 2.0),),
            resolution=64,
            is_built_in=False,
        ),
        Workload(
            "distilgpt2", 8, (Target(PYTHON, FASTEST_PEER, 1.5),), tokens=128, is_built_in=False
        ),
        Workload(
            "resnet50",
            1,
            (Target(ONLINE, EAGER, 3.0), Target(ONLINE, GRAPHED, 1.0)),
            resolution=224,
            on_one_gpu=True,
        ),
    )
}


def obstacle(name: str, workload: Workload, gpus: int) -> str | None:
    """Why a contender cannot run a workload, if it cannot. On the CPU `gpus` is 0."""
    if name == GRAPHED and not gpus:
        return "needs a GPU"
    if name in (DDP, PIPELINING, ONE_F_ONE_B) and workload.batch_size < WIDTH:
        return f"cannot split a batch of {workload.batch_size}"
    if name in (DDP, PIPELINING, *IN_THREADS) and 0 < gpus < WIDTH:
        return f"NCCL needs a GPU for each of {WIDTH} processes"
    return None
