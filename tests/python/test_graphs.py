"""Never a silently wrong graph."""

import copy
import gc
import random
import traceback

import numpy as np
import pytest
import torch
from eager import assert_same_state, assert_trains_as_eager, labelled, mlp
from torch import nn
from torch.nn.functional import cross_entropy

import millrace


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ClipLarge(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-100, 100)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 4 else 2 * x


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(8)

    def forward(self, x):
        self.mean = self.mean + x.detach().mean(0)
        return x - self.mean


class Wraps(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


REPEATABLE = {
    "custom backward": lambda: Calls(Reverse.apply),
    "rarely custom backward": lambda: Calls(ClipLarge.apply),
    "branch": lambda: Calls(lambda x: x if x.sum() > 0 else 2 * x),
    "loop over rows": lambda: Calls(lambda x: torch.stack([row * 2 for row in x])),
    "counter": Counts,
    "tensor attribute": Remembers,
}
UNFIT = REPEATABLE | {
    "python's generator": lambda: Calls(lambda x: x * 2 if random.random() < 1e-9 else x),
    "numpy's generator": lambda: Calls(lambda x: x * 2 if np.random.rand() < 1e-9 else x),
}


@pytest.mark.parametrize("kind", REPEATABLE)
def test_what_a_graph_would_get_wrong_runs_as_a_python_layer(kind):
    model = mlp(nn.Sequential(nn.Linear(8, 8), REPEATABLE[kind]()), nn.Tanh())
    with pytest.warns(UserWarning, match="'2.1' runs as a Python layer.*GIL") as notices:
        assert_trains_as_eager(
            model,
            labelled(6, 4, 8),
            cross_entropy,
            parts=2,
            stages=3,
            plan=millrace.Plan(balance=[3, 1, 2]),
        )
    assert len(notices) == 1


@pytest.mark.parametrize("kind", UNFIT)
def test_outside_a_sequence_it_is_refused_by_name(kind):
    model = Wraps(mlp(UNFIT[kind]()))
    before = copy.deepcopy(model)
    with pytest.raises(millrace.InvalidArgument, match=r"'inner\.2' .* cannot be exported"):
        millrace.Pipeline(model, labelled(6)[0], loss=cross_entropy)
    assert_same_state(model, before, 0)
    assert getattr(model.inner[2], "calls", 0) == 0


def test_a_custom_backward_behind_zero_weights_is_found():
    model = mlp(Calls(Reverse.apply))
    nn.init.zeros_(model[-1].weight)
    with pytest.raises(millrace.InvalidArgument, match="custom backward"):
        millrace.Pipeline(Wraps(model), labelled(6)[0], loss=cross_entropy)


class Odd(nn.Module):
    """Views that are written to, a shared buffer, a module that runs twice, and a no_grad block."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.unused = nn.Linear(1, 1)
        self.register_buffer("scale", torch.rand(8))
        self.register_buffer("shift", torch.rand(8), persistent=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, *, gain=1.0):
        x = self.first(x) * self.scale
        half = x[:, :4]
        y = self.twice(x + self.shift)
        half.mul_(gain)
        with torch.no_grad():
            self.seen += x.size(0)
            size = y.abs().amax(1, keepdim=True)
        y = self.twice(y / size + x) * self.scale
        return self.last(y.view(x.size(0) * 2, -1).tanh().view(-1, 8) + self.shift)


def test_every_cut_of_an_odd_model_is_exact():
    model = Odd().double()
    batches = [({"x": x, "gain": 0.5}, y) for x, y in labelled(6, 2, 5)]
    layers = millrace.balance(model, batches[0], loss=cross_entropy, stages=1).layers
    # No cut falls before the first call of `twice` or after it, while `half` waits to be changed.
    assert layers == ["first", "Odd:add", "twice", "Odd:add#2", "last"]
    assert_trains_as_eager(model, batches, cross_entropy, stages=len(layers))


def test_a_branch_on_a_size_refuses_the_other_side_and_harms_nothing():
    model = nn.Sequential(Calls(lambda x: x if x.size(0) < 6 else 2 * x), mlp())
    with millrace.Pipeline(model, labelled(4)[0], loss=cross_entropy, devices="cpu") as pipeline:
        with pytest.raises(millrace.InvalidArgument, match=r"needs input0\.size\(0\) <"):
            pipeline.push(*labelled(7)[0])
        assert pipeline.push(*labelled(5)[0]) == 0


def test_a_branch_on_one_row_is_not_missed():
    model = nn.Sequential(Calls(lambda x: 2 * x if x.size(0) == 1 else x), mlp())
    pipeline = millrace.Pipeline(model, labelled(4)[0], loss=cross_entropy, devices="cpu")
    with pytest.raises(millrace.InvalidArgument, match="another output"):
        pipeline.push(*labelled(1)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model[2], "p", 0.1), r"'2\.p' has changed"),
        (lambda model: model[2].eval(), "'2' is in another mode"),
        (lambda model: model.__setitem__(1, nn.ReLU()), "has been replaced"),
    ],
)
def test_a_change_that_the_graph_would_miss_is_refused(change, message):
    model, (batch,) = mlp(nn.Dropout()), labelled(4)
    with millrace.Pipeline(model, batch, loss=cross_entropy, devices="cpu") as pipeline:
        change(model)
        with pytest.raises(millrace.InvalidArgument, match=message):
            pipeline.push(*batch)


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = mlp(nn.BatchNorm1d(8), nn.BatchNorm1d(8))
    model[2].eval().requires_grad_(False)
    assert_trains_as_eager(model, labelled(8, 6), cross_entropy, parts=2)
    assert (model[2].num_batches_tracked, model[3].num_batches_tracked) == (0, 4)


def test_an_error_in_a_graph_names_the_module():
    model = nn.Sequential(nn.Sequential(nn.Embedding(5, 4)), mlp()).double()
    labels = torch.zeros(4, dtype=torch.long)
    pipeline = millrace.Pipeline(model, (labels, labels), loss=cross_entropy, devices="cpu")
    pipeline.push(labels + 9, labels)
    with pytest.raises(millrace.StageError, match="index out of range") as error:
        pipeline.drain()
    assert (error.value.stage, error.value.layer) == (0, "0.0")


def fail_on_large_numbers(x):
    if x.abs().max() > 1e5:
        raise KeyError("too large")
    return x


class FailsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * fail_on_large_numbers(*ctx.saved_tensors)


@pytest.mark.filterwarnings("ignore:.*GIL")
@pytest.mark.parametrize("function", [fail_on_large_numbers, FailsBackward.apply])
def test_a_python_error_keeps_its_traceback(function):
    model, ((x, y),) = nn.Sequential(nn.Linear(4, 4), Calls(function), mlp()).double(), labelled(4)
    pipeline = millrace.Pipeline(model, (x, y), loss=cross_entropy, devices="cpu")
    pipeline.push(x * 1e9, y)
    with pytest.raises(millrace.StageError, match="layer '1'") as error:
        pipeline.drain()
    cause = error.value.__cause__
    assert isinstance(cause, KeyError)
    assert traceback.extract_tb(cause.__traceback__)[-1].name == "fail_on_large_numbers"


def test_checking_a_graph_leaves_no_copy_of_the_weights():
    model = nn.Sequential(nn.Linear(4, 37), nn.Linear(37, 3)).double()
    with millrace.Pipeline(model, labelled(4)[0], loss=cross_entropy, devices="cpu"):
        gc.collect()
        parameters = (each for each in gc.get_objects() if type(each) is nn.Parameter)
        assert sum(each.shape == (37, 4) for each in parameters) == 1
