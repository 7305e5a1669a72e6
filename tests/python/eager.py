"""What a pipeline is held against: plain PyTorch."""

import copy

import torch

import millrace


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.9)


def loss_of(model, loss, inputs, target):
    if isinstance(inputs, dict):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    if loss == "model":
        return output if isinstance(output, torch.Tensor) else output["loss"]
    return loss(output, target)


def train_eagerly(model, batches, loss, *, parts=1, make_optimizer=sgd):
    """With several parts, it accumulates gradients, as a model with batch norm needs."""
    optimizer = make_optimizer(model)
    losses = []
    for inputs, target in batches:
        optimizer.zero_grad()
        if parts == 1:
            values = [loss_of(model, loss, inputs, target)]
        else:
            pairs = zip(inputs.tensor_split(parts), target.tensor_split(parts), strict=True)
            values = [loss_of(model, loss, x, y) * len(x) / len(inputs) for x, y in pairs]
        sum(values).backward()
        losses.append(sum(values).item())
        optimizer.step()
    return losses


def assert_same_state(model, expected, tolerance=1e-9):
    found = model if isinstance(model, dict) else model.state_dict()
    torch.testing.assert_close(found, dict(expected.state_dict()), rtol=tolerance, atol=tolerance)


def assert_trains_as_eager(model, batches, loss, *, parts=1, tolerance=1e-9, **options):
    """Returns the closed pipeline."""
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    options = {"stages": 2, "schedule": "1f1b", "microbatches": 2, "devices": "cpu"} | options
    with millrace.Pipeline(
        model, batches[0], loss=loss, optimizer=sgd(model), **options
    ) as pipeline:
        for batch in batches:
            pipeline.push(*batch)
        pipeline.drain()
        losses = [result.loss for result in pipeline.results()]
    expected = train_eagerly(twin, batches, loss, parts=parts)
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=tolerance)
    assert_same_state(model, twin, tolerance)
    assert any(not start[name].equal(p) for name, p in model.named_parameters())
    return pipeline


def mlp(*middle):
    layers = (torch.nn.Linear(4, 8), torch.nn.Tanh(), *middle, torch.nn.Linear(8, 3))
    return torch.nn.Sequential(*layers).double()


def labelled(*sizes):
    return [(torch.randn(n, 4, dtype=torch.float64), torch.randint(3, (n,))) for n in sizes]
