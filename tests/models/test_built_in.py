"""The built-in models against torchvision's, and against the same networks written in Python."""

import pytest
import torch
import torchvision
from torch import nn

from bench.peers import networks
from tests.models import references
from tests.models.probe import Call, assert_same_in_pytorch, require_the_same_kernels

CIFAR = (3, 32, 32, 10)


def randomize_batch_norms(model, images):
    """Random scales, and statistics that fit them, so that deep networks keep outputs near 1."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.1, 0.5)
            nn.init.normal_(module.bias, std=0.2)
            module.momentum = 1.0
    with torch.no_grad():
        model(images)


# Saved plans count layers, so these counts must not change.
@pytest.mark.parametrize(
    ("name", "layers", "parameters"),
    [
        ("lenet", 8, 62_006),
        ("convnet", 14, 43_226),
        ("resnet20", 64, 272_474),
        ("resnet18", 61, 11_181_642),
        ("resnet50", 159, 23_528_522),
        ("resnet101", 312, 42_520_650),
        ("resnet152", 465, 58_164_298),
        ("densenet100", 350, 769_162),
        ("mnist-small", 10, 268_650),
        ("mnist-dropout", 11, 1_626_442),
        ("pixelnet", 302, 3_829_610),
        ("framenet", 301, 3_752_714),
        ("gpt-tiny", 44, 798_720),
    ],
)
def test_size(probe, name, layers, parameters):
    reply = probe(name, shape=CIFAR)
    reply.parameters.pop("head.weight", None)  # gpt-tiny's embedding under a second name
    assert len(reply.layers) == layers
    assert sum(each.numel() for each in reply.parameters.values()) == parameters


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnet101", "resnet152"])
def test_gives_torchvisions_outputs(probe, name):
    model = torchvision.models.get_model(name)
    randomize_batch_norms(model, torch.randn(8, 3, 64, 64))
    calls = [Call(torch.randn(2, 3, 64, 64), modes={"": False})]
    reply = probe(name, *calls, shape=(3, 64, 64, 1000), state=model.state_dict())
    assert_same_in_pytorch(reply, model, calls, tolerance=1e-4)
    assert (reply.outputs[0][0] - reply.outputs[0][1]).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("lenet", networks.lenet),
        ("convnet", networks.convnet),
        ("resnet20", networks.resnet20),
        ("mnist-small", references.mnist_small),
        ("densenet100", references.densenet100),
        ("resnet50", lambda: torchvision.models.resnet50(num_classes=10)),
        ("resnet50", networks.resnet50),
    ],
)
def test_trains_and_evaluates_as_in_pytorch(probe, name, build):
    if name == "resnet50":  # Its last norms see three numbers each, and amplify any rounding.
        require_the_same_kernels()
    model = build().double()
    images = torch.randn(3, 3, 32, 32, dtype=torch.float64)
    calls = [Call(images, backward=True), Call(images, modes={"": False})]
    reply = probe(name, *calls, shape=CIFAR, state=model.state_dict())
    assert_same_in_pytorch(reply, model, calls, tolerance=1e-9)


def test_mnist_dropout_evaluates_as_in_pytorch(probe):
    model = references.mnist_dropout().double()
    calls = [Call(torch.randn(3, 3, 32, 32, dtype=torch.float64), modes={"": False})]
    reply = probe("mnist-dropout", *calls, shape=CIFAR, state=model.state_dict())
    assert_same_in_pytorch(reply, model, calls, tolerance=1e-9)


@pytest.mark.parametrize("name", ["pixelnet", "framenet"])
def test_timing_networks_train_as_in_pytorch(probe, name):
    model = getattr(references, name)().double()
    model.load_state_dict(probe(name, shape=CIFAR).state)
    calls = [Call(torch.randn(1, 3, 8, 9, dtype=torch.float64), backward=True)]
    reply = probe(name, *calls, shape=CIFAR, state=model.state_dict())
    assert_same_in_pytorch(reply, model, calls, tolerance=1e-9)


@pytest.mark.parametrize(("name", "size"), [("pixelnet", 2), ("pixelnet", 24), ("framenet", 8)])
def test_timing_networks_keep_their_gradients_far_from_denormal(probe, name, size):
    call = Call(torch.randn(1, 3, size, size), backward=True)
    (gradients,) = probe(name, call, shape=(3, size, size, 10)).gradients
    for key, gradient in gradients.items():
        assert 1e-4 < gradient.abs().max() < 1e4, key


def test_gpt_trains_and_evaluates_as_in_pytorch(probe):
    model = references.GptTiny().double()
    calls = [
        Call(torch.randint(10, (2, 32)), backward=True),
        Call(torch.randint(10, (3, 5)), modes={"": False}),
    ]
    reply = probe("gpt-tiny", *calls, shape=CIFAR, state=model.state_dict())
    assert_same_in_pytorch(reply, model, calls, tolerance=1e-9)


def test_gpt_follows_the_shape(probe):
    shape = (0, 0, 6, 50)
    reply = probe("gpt-tiny", Call(torch.randint(50, (2, 6))), shape=shape)
    assert reply.outputs[0].shape == (2, 50, 6)
    with pytest.raises(RuntimeError, match="T at most 6"):
        probe("gpt-tiny", Call(torch.randint(50, (2, 7))), shape=shape)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lenet", (1, 28, 28, 3)),
        ("lenet", (2, 16, 23, 1)),
        ("convnet", (1, 1, 1, 2)),
        ("convnet", (4, 33, 18, 100)),
        ("resnet20", (1, 7, 28, 5)),
        ("resnet18", (1, 28, 45, 5)),
        ("densenet100", (1, 4, 9, 5)),
    ],
)
def test_follows_the_shape_in_either_layout(probe, name, shape):
    images = torch.randn(2, *shape[:3])
    channels_last = images.contiguous(memory_format=torch.channels_last)
    reply = probe(name, Call(images, modes={"": False}), Call(channels_last), shape=shape)
    assert reply.outputs[0].shape == (2, shape[3])
    torch.testing.assert_close(reply.outputs[1], reply.outputs[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("convnet", networks.convnet),
        ("resnet18", lambda: torchvision.models.resnet18(num_classes=10)),
        ("densenet100", references.densenet100),
    ],
)
def test_is_initialised_as_in_pytorch(probe, name, build):
    reply = probe(name, shape=CIFAR)
    for key, expected in build().named_parameters():
        actual = reply.parameters[key]
        if expected.std() == 0:
            assert actual.equal(expected), key
        elif expected.numel() > 1000:
            assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.15), key


def test_the_seed_decides_the_weights(probe):
    first, again, other = (probe("resnet20", shape=CIFAR, seed=seed).state for seed in (1, 1, 2))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert not other["conv1.weight"].equal(first["conv1.weight"])


def test_the_skip_tensor_crosses_cuts_in_its_smaller_form(probe):
    layers = probe("resnet50", shape=CIFAR).layers
    assert layers.index("layer2.0.downsample.0") == layers.index("layer2.0.conv1") + 1
    assert layers.index("layer1.0.downsample.1") == layers.index("layer1.0.join") - 1
