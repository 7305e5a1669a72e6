"""One training step in each of the ways that PyTorch offers.

Every rank gets the whole network and the whole batch, and takes its own share of them.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from . import stages, workloads
from .contender import Settings
from .networks import NETWORKS

Step = Callable[[Tensor, Tensor], None]


def network_and_inputs(
    workload: workloads.Workload, settings: Settings, device: torch.device
) -> tuple[nn.Module, Tensor]:
    """The same on every rank."""
    torch.manual_seed(0)
    if workload.tokens:
        from .language_model import Logits  # transformers is slow to import.

        tokens = torch.randint(workload.classes, (workload.batch_size, workload.tokens))
        return Logits().to(device), tokens.to(device)
    layout = torch.channels_last if settings.get("channels_last") else torch.contiguous_format
    images = torch.randn(workload.batch_size, 3, workload.resolution, workload.resolution)
    network = NETWORKS[workload.model]()
    return network.to(device, memory_format=layout), images.to(device, memory_format=layout)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def adam(network: nn.Module, *, capturable: bool = False) -> Optimizer:
    return torch.optim.Adam(network.parameters(), fused=True, capturable=capturable)


def _minimising(loss: Callable[[Tensor, Tensor], Tensor], optimizer: Optimizer) -> Step:
    def step(inputs: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        loss(inputs, labels).backward()
        optimizer.step()

    return step


def _loss_of(network: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda inputs, labels: cross_entropy(network(inputs), labels)


def eager(network: nn.Module, settings: Settings, optimizer: Optimizer | None = None) -> Step:
    return _minimising(_loss_of(network), optimizer or adam(network))


def compiled(network: nn.Module, settings: Settings, optimizer: Optimizer | None = None) -> Step:
    options = {settings["inductor"]: True} if settings["inductor"] else None
    loss = torch.compile(_loss_of(network), fullgraph=True, dynamic=False, options=options)
    return _minimising(loss, optimizer or adam(network))


def graphed(network: nn.Module, settings: Settings) -> Step:
    """Captures the whole step at its first call. Later calls must pass the same two tensors."""
    plain_step = _minimising(_loss_of(network), adam(network, capturable=True))
    graph = None

    def step(inputs: Tensor, labels: Tensor) -> None:
        nonlocal graph
        if graph is None:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    plain_step(inputs, labels)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                plain_step(inputs, labels)
        graph.replay()

    return step


def data_parallel(network: nn.Module, settings: Settings) -> Step:
    replica = nn.parallel.DistributedDataParallel(
        network, broadcast_buffers=False, gradient_as_bucket_view=True, static_graph=True
    )
    step = eager(replica, settings)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return lambda inputs, labels: step(inputs.chunk(ranks)[rank], labels.chunk(ranks)[rank])


def pipelined(network: nn.Module, settings: Settings) -> Step:
    # Slow to import, and of no use to the other peers.
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    half = stages.split(network, settings["cut"], channels_last=settings["channels_last"])[rank]
    stage = PipelineStage(half, rank, dist.get_world_size(), next(half.parameters()).device)
    microbatches = settings["microbatches"]

    # Scaling the loss is cheaper than the schedule's own pass over every gradient.
    def share_of_loss(logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels) / microbatches

    schedule = Schedule1F1B(stage, microbatches, share_of_loss, scale_grads=False)
    optimizer = adam(half)

    def step(inputs: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(inputs, return_outputs=False)
        else:
            schedule.step(target=labels, return_outputs=False)
        optimizer.step()

    return step


TRAINERS: dict[str, Callable[[nn.Module, Settings], Step]] = {
    workloads.EAGER: eager,
    workloads.COMPILED: compiled,
    workloads.GRAPHED: graphed,
    workloads.DDP: data_parallel,
    workloads.PIPELINING: pipelined,
}
