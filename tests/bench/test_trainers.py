"""The peers do the whole work of training: a peer that skipped some would look fast."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

from bench.peers import stages, trainers
from bench.peers.language_model import Logits
from bench.peers.workloads import CLASSES, DDP, EAGER, PIPELINING, WORKLOADS

CPU = torch.device("cpu")
SETTINGS = {"channels_last": True, "microbatches": 4, "cut": "conv2"}


def weights_after(steps, peer):
    network, images = trainers.network_and_inputs(WORKLOADS["lenet-b16"], SETTINGS, CPU)
    step = trainers.TRAINERS[peer](network.double(), SETTINGS)
    labels = torch.Generator().manual_seed(1)
    for _ in range(steps):
        step(images.double(), torch.randint(CLASSES, (len(images),), generator=labels))
    return network.state_dict()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    weights = {peer: weights_after(3, peer) for peer in (EAGER, DDP, PIPELINING)}
    torch.save(weights | {"initial": weights_after(0, EAGER)}, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_ddp_and_pipelining_reach_the_weights_of_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Both ranks then share one import of torch.
    multiprocessing.set_forkserver_preload(["torch.distributed.pipelining", "torch._dynamo"])
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), 2, start_method="forkserver")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    expected = first[EAGER]
    assert not any(expected[key].equal(first["initial"][key]) for key in expected)
    joined = {key: (first if "conv1" in key else second)[PIPELINING][key] for key in expected}
    for weights in (first[DDP], second[DDP], joined):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(("cut", "tensors"), [("layer2.0.conv1", 1), ("layer2.0.conv2", 2)])
def test_stages_compute_the_network_and_exchange_contiguous_tensors(cut, tensors, channels_last):
    settings = {"channels_last": channels_last}
    network, images = trainers.network_and_inputs(WORKLOADS["resnet20-b1"], settings, CPU)
    assert cut in stages.possible_cuts(network)
    first, second = stages.split(network, cut, channels_last=channels_last)

    crossing = [tensor.detach().requires_grad_() for tensor in first(images)]
    output = second(*crossing)
    output.sum().backward()

    assert len(crossing) == tensors
    assert all(each.is_contiguous() and each.grad.is_contiguous() for each in crossing)
    torch.testing.assert_close(output, network(images))


def test_the_language_models_stages_compute_the_whole():
    network = Logits(n_embd=8, n_head=2, vocab_size=11, bos_token_id=0, eos_token_id=0).eval()
    tokens = torch.randint(11, (2, 5))
    first, second = stages.split(network, "4", channels_last=False)
    torch.testing.assert_close(second(first(tokens)), network(tokens))
