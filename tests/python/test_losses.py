"""Micro-batches give the gradient of the whole batch, whatever the loss divides by."""

import pytest
import torch
from eager import assert_trains_as_eager, labelled, mlp
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, mse_loss, nll_loss, one_hot

import millrace

WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def each(output, target):
    return cross_entropy(output, target, reduction="none")


ADDITIVE = {
    "ignored": cross_entropy,
    "weighted module": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
    "weighted closure": lambda o, t: nll_loss(o.log_softmax(1), t, WEIGHTS),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "sum over rows": lambda o, t: each(o, t).sum() / o.size(0),
    "sum over count": lambda o, t: each(o, t).sum() / (t >= 0).sum().clamp(min=1),
    "sum over item": lambda o, t: each(o, t).sum() / (t >= 0).sum().item(),
    "masked mean": lambda o, t: each(o, t)[t >= 0].mean(),
    "masked squares": lambda o, t: mse_loss(o[:, 0][mask := t >= 0], t[mask].double()),
    "two divisors": lambda o, t: cross_entropy(o, t) + 0.3 * o.square().mean(),
    "batch mean": lambda o, t: kl_div(
        o.log_softmax(1), one_hot(t.clamp(min=0), 3).double(), reduction="batchmean"
    ),
}
NOT_ADDITIVE = {
    "root": lambda o, t: cross_entropy(o, t).sqrt(),
    "normalised mask": lambda o, t: (each(o, t) * (t >= 0) / (t >= 0).double().mean()).mean(),
    "contrastive": lambda o, t: cross_entropy(o @ o.T, torch.arange(t.size(0))),
}


def padded_batches():
    """The example has no padding, and later a whole micro-batch is nothing else."""
    batches = labelled(6, 6, 7)
    batches[1][1][:3] = -100
    batches[2][1][-2:] = -100
    return batches


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ADDITIVE)
def test_the_whole_batch(name):
    assert_trains_as_eager(mlp(), padded_batches(), ADDITIVE[name], microbatches=3, balance=[1, -1])


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels):
        scores = self.net(x)
        targets = labels.clone()
        targets[targets == 2] = -100
        penalty = sum(weight.square().sum() for weight in self.parameters())
        both = cross_entropy(scores, labels) + cross_entropy(-scores, targets)
        return {"scores": scores, "loss": both + 0.01 * penalty}


def test_a_models_own_loss_with_two_divisors_and_a_penalty_also_on_replicas():
    batches = [(batch, None) for batch in padded_batches()]
    assert_trains_as_eager(OwnLoss(), batches, "model", microbatches=4, replicas=2)


@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_one_that_does_not_add_up_is_not_split(name):
    loss = NOT_ADDITIVE[name]
    with pytest.warns(UserWarning, match="batches are not split"):
        assert_trains_as_eager(mlp(), labelled(8, 8), loss, microbatches=0)
    with pytest.raises(millrace.InvalidArgument, match="give microbatches=1"):
        millrace.Pipeline(mlp(), labelled(8)[0], loss=loss, microbatches=2)
    assert_trains_as_eager(mlp(), labelled(8, 8), loss, parts=2, loss_per_microbatch=True)


def test_a_loss_that_does_not_export_runs_in_python():
    def branching(output, target):
        return cross_entropy(output, target) if (target >= 0).any() else output.sum() * 0

    with pytest.warns(UserWarning, match="GIL|not split") as notices:
        assert_trains_as_eager(mlp(), padded_batches(), branching, microbatches=0)
    assert len(notices) == 2


def test_a_metric_is_summed_over_the_batch():
    model, ((x, y),) = mlp(), labelled(8)
    expected = (model(x).argmax(1) == y).sum().item()
    options = {"metric": lambda o, t: (o.argmax(1) == t).sum(), "microbatches": 3, "devices": "cpu"}
    with millrace.Pipeline(model, (x, y), loss=cross_entropy, **options) as pipeline:
        assert pipeline.evaluate(x, y).metric == expected > 0


def test_a_loss_that_reaches_the_models_parameters_is_refused():
    model, (batch,) = mlp(), labelled(4)

    def loss(output, target):
        return cross_entropy(output, target) + sum(each.abs().sum() for each in model.parameters())

    with pytest.raises(millrace.InvalidArgument, match="the loss uses parameters"):
        millrace.Pipeline(model, batch, loss=loss, devices="cpu")


def test_a_change_to_the_loss_is_refused():
    criterion, factor, (batch,) = nn.CrossEntropyLoss(), 1.0, labelled(4)

    def loss(output, target):
        return factor * criterion(output, target)

    with millrace.Pipeline(mlp(), batch, loss=loss, devices="cpu") as pipeline:
        factor = 2.0
        with pytest.raises(millrace.InvalidArgument, match=r"'loss\.factor' has changed"):
            pipeline.push(*batch)
        factor, criterion.label_smoothing = 1.0, 0.1
        with pytest.raises(millrace.InvalidArgument, match="label_smoothing' has changed"):
            pipeline.push(*batch)


def test_a_metric_may_give_a_python_number_and_a_loader_inputs_alone():
    model, (batch,) = mlp(), labelled(4)

    def metric(output, target):
        return (output.argmax(1) == target).sum().item()

    with millrace.Pipeline(model, batch, loss=cross_entropy, metric=metric) as pipeline:
        scored, (plain,) = pipeline.evaluate(*batch), pipeline.evaluate([[batch[0]]])
    assert scored.metric == metric(plain.output, batch[1])
