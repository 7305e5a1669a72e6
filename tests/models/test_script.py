"""load_script against the eager Python model that was saved."""

import copy
import zipfile
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from tests.models.probe import Call, Refusal, assert_same_in_pytorch

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning"
)
scripted_or_traced = pytest.mark.parametrize("traced", [False, True], ids=["scripted", "traced"])


def rows(count=4):
    return torch.randn(count, 3)


@pytest.fixture
def save(tmp_path):
    def save_model(model, traced=False, example=None):
        if traced:
            example = rows() if example is None else example
            saved = torch.jit.trace(copy.deepcopy(model), example, check_trace=False)
            saved.load_state_dict(model.state_dict())  # Tracing moved batch norm's statistics.
        else:
            saved = torch.jit.script(model)
        saved.save(tmp_path / "net.pt")
        return tmp_path / "net.pt"

    return save_model


@pytest.fixture
def compare(probe, save):
    """Demands the very bits of eager PyTorch; by default in training and then in evaluation."""

    def compare_model(model, *calls, traced=False):
        calls = calls or [
            # TorchScript's default executor changes its plan on the third call.
            *(Call(rows(count), backward=True) for count in (4, 4, 4, 4, 7)),
            Call(rows(), modes={"": False}),
        ]
        reply = probe(save(model, traced, calls[0].input), *calls)
        assert_same_in_pytorch(reply, model, calls, tolerance=0)
        return reply

    return compare_model


class Residual(nn.Sequential):
    def forward(self, x):
        y = x
        for layer in self:
            y = layer(y)
        return x + y


class Split(nn.Module):
    def forward(self, x) -> tuple[Tensor, Tensor]:
        return x.sin(), x * 2


class Widen(nn.Module):
    def forward(self, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return pair[1], pair[0].exp(), pair[0]


class WidenAgain(nn.Module):
    def forward(self, xs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return xs[0], xs[1], xs[2], xs[0] - xs[2]


class ToList(nn.Module):
    def forward(self, xs: tuple[Tensor, Tensor, Tensor, Tensor]) -> list[Tensor]:
        return [xs[3], xs[2] * xs[1], xs[0]]


class Join(nn.Module):
    def forward(self, xs: list[Tensor]):
        return xs[0] + xs[1] * xs[2]


class ToDict(nn.Module):
    def forward(self, x) -> dict[str, Tensor]:
        return {"x": x}


class FromDict(nn.Module):
    def forward(self, values: dict[str, Tensor]):
        return values["x"]


class MovingScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        y = x * self.scale
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * x.detach().mean(0)
        return y


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


def regularized():
    return nn.Sequential(nn.Linear(3, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()), nn.GELU())


@scripted_or_traced
def test_flattens_only_exact_sequentials(compare, traced):
    layers = OrderedDict(
        stem=nn.Linear(3, 5, bias=False),
        body=nn.Sequential(nn.BatchNorm1d(5), nn.Sequential(nn.ReLU(inplace=True), nn.Dropout())),
        skip=Residual(nn.Linear(5, 5), nn.Tanh()),
        nothing=nn.Identity(),
        empty=nn.Sequential(),
        norm=nn.BatchNorm1d(5, affine=False, track_running_stats=False),
    )
    reply = compare(nn.Sequential(layers), traced=traced)
    assert " ".join(reply.layers) == "stem body.0 body.1.0 body.1.1 skip nothing empty norm"
    assert reply.warnings == []


@scripted_or_traced
def test_passes_tuples_and_lists(compare, traced):
    model = nn.Sequential(nn.Linear(3, 3), Split(), Widen(), WidenAgain(), ToList(), Join())
    assert len(compare(model, traced=traced).layers) == 6


@scripted_or_traced
def test_tied_weights_and_reused_modules_sum_their_gradients(compare, traced):
    first, tied, dropout = nn.Linear(3, 3), nn.Linear(3, 3), nn.Dropout(0.2)
    tied.weight = first.weight
    model = nn.Sequential(first, dropout, nn.Sequential(nn.Tanh(), tied), dropout, first)
    compare(model, traced=traced)


@scripted_or_traced
def test_a_module_may_be_shared_between_blocks(compare, traced):
    dropout = nn.Dropout(0.2)
    blocks = (Residual(nn.Linear(3, 3), dropout) for _ in range(2))
    compare(nn.Sequential(*blocks), traced=traced)


@scripted_or_traced
def test_a_sequential_of_torchvisions_blocks(compare, traced):
    resnet = torchvision.models.resnet18()
    model = nn.Sequential(*list(resnet.children())[:6])
    images = torch.randn(2, 3, 16, 16)
    reply = compare(model, Call(images, backward=True), Call(images, {"": False}), traced=traced)
    assert reply.layers == ["0", "1", "2", "3", "4.0", "4.1", "5.0", "5.1"]


@scripted_or_traced
def test_computes_with_the_registered_tensors(probe, save, traced):
    model = regularized()
    path = save(model, traced)
    for tensor in model.double().state_dict().values():
        tensor += 1
    calls = [Call(rows().double(), backward=True), Call(rows().double(), modes={"": False})]
    reply = probe(path, *calls, state=model.state_dict())
    assert_same_in_pytorch(reply, model, calls, tolerance=0)


@scripted_or_traced
def test_autocast_applies_and_ends(compare, traced):
    calls = [Call(rows(), backward=True, autocast=on) for on in (True, False, True)]
    reply = compare(regularized(), *calls, traced=traced)
    assert [each.dtype for each in reply.outputs] == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_cuts_inside_a_nested_sequential_that_passes_tuples(compare):
    inner = nn.Sequential(Split(), Widen(), WidenAgain())
    reply = compare(nn.Sequential(nn.Linear(3, 3), inner, ToList(), Join()))
    assert reply.layers == ["0", "1.0", "1.1", "1.2", "2", "3"]


def test_a_nested_sequential_that_cannot_be_cut_is_one_layer(compare):
    reply = compare(nn.Sequential(nn.Linear(3, 3), nn.Sequential(ToDict(), FromDict())))
    assert reply.layers == ["0", "1"]


def test_a_layer_may_have_default_arguments(compare):
    model = nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8))
    compare(model, Call(torch.randint(9, (5, 2)), backward=True))


def test_frozen_parameters_stay_frozen(compare):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 2))
    assert set(compare(model).gradients[0]) == {"1.weight", "1.bias"}


def test_a_rebound_buffer_is_followed_and_stays_tied(compare):
    scale = MovingScale()
    reply = compare(nn.Sequential(nn.Linear(3, 3), scale, Residual(MovingScale()), scale))
    assert not reply.buffers["1.scale"].equal(torch.ones(3))
    assert reply.warnings == []


def test_a_non_persistent_buffer_is_listed_as_the_scripted_model_lists_it(probe, save):
    layer = MovingScale()
    layer.register_buffer("scale", torch.ones(3), persistent=False)
    path = save(nn.Sequential(layer))
    assert list(probe(path).buffers) == list(torch.jit.load(path).state_dict()) == ["0.scale"]


class CounterInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(1)

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize("counter", [Counter, CounterInPlace])
def test_refuses_state_outside_buffers(probe, save, counter):
    path = save(nn.Sequential(nn.Sequential(Residual(counter()))))
    assert_refused(probe, path, "'0.0.0.calls', which is not a buffer")


@scripted_or_traced
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_refuses_an_embedding_with_a_max_norm(probe, save, kind, traced):
    path = save(nn.Sequential(kind(9, 4, max_norm=1.0)), traced, torch.randint(9, (5, 2)))
    assert_refused(probe, path, "max_norm")


@scripted_or_traced
def test_train_reaches_each_submodule(compare, traced):
    model = nn.Sequential(Residual(nn.BatchNorm1d(3), nn.Dropout()))
    calls = [Call(rows(), modes={"0.0": False}), Call(rows(), modes={"0": True, "0.1": False})]
    reply = compare(model, Call(rows()), *calls, traced=traced)
    assert reply.modes == {"": True, "0": True, "0.0": True, "0.1": False}


@scripted_or_traced
def test_a_submodule_saved_in_evaluation_mode_stays_so(compare, traced):
    model = regularized()
    model[1].eval()
    reply = compare(model, Call(rows(), backward=True), traced=traced)
    assert [name for name, training in reply.modes.items() if not training] == ["1", "1.0", "1.1"]
    assert reply.warnings == []


def test_a_model_scripted_in_evaluation_mode_trains(probe, save):
    model = regularized().eval()
    calls = [Call(rows(), backward=True)]
    reply = probe(save(model), *calls)
    assert_same_in_pytorch(reply, model.train(), calls, tolerance=0)
    (warning,) = reply.warnings
    assert "saved in evaluation mode" in warning


def test_a_trace_in_evaluation_mode_only_infers(probe, save):
    model = regularized().eval()
    path = save(model, traced=True)
    calls = [Call(rows(), modes={"": False})]
    assert_same_in_pytorch(probe(path, *calls), model, calls, tolerance=0)
    with pytest.raises(RuntimeError, match=r"'1\.0' was traced in evaluation mode"):
        probe(path, Call(rows(), backward=True))
    unseen = nn.Sequential(torchvision.ops.StochasticDepth(0.5, "row"), nn.Linear(3, 3)).eval()
    with pytest.raises(RuntimeError, match="'0' was traced in evaluation mode"):
        probe(save(unseen, traced=True), Call(rows(), backward=True))


@pytest.mark.parametrize(
    "layer", [FunctionalDropout(), torchvision.ops.StochasticDepth(0.5, "row")]
)
def test_refuses_to_evaluate_with_noise_that_a_trace_cannot_turn_off(probe, save, layer):
    model = nn.Sequential(nn.Dropout(), layer).train()
    call = Call(rows(), modes={"": False})
    with pytest.raises(RuntimeError, match="'1' was traced in training mode"):
        probe(save(model, traced=True), call)
    assert probe(save(model), call).outputs[0].equal(call.input)


@scripted_or_traced
def test_instance_norm_keeps_test_data_out_of_its_statistics(compare, traced):
    model = nn.Sequential(nn.InstanceNorm1d(3, track_running_stats=True))
    series = torch.randn(2, 3, 5)
    reply = compare(model, Call(series), Call(series * 2, modes={"": False}), traced=traced)
    assert reply.warnings == []


def assert_refused(probe, path, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        probe(path)
    assert str(path) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_refuses_what_is_no_file(probe, tmp_path):
    assert_refused(probe, tmp_path / "absent.pt", "does not exist")
    assert_refused(probe, tmp_path, "is a folder")


@pytest.mark.parametrize("text", ["", "import torch\n"])
def test_refuses_other_files(probe, tmp_path, text):
    (tmp_path / "net.pt").write_text(text)
    assert_refused(probe, tmp_path / "net.pt", "not a TorchScript file")


@pytest.mark.parametrize("as_zip", [True, False])
def test_refuses_pickles(probe, tmp_path, as_zip):
    for content in (regularized(), regularized().state_dict()):
        torch.save(content, tmp_path / "net.pt", _use_new_zipfile_serialization=as_zip)
        assert_refused(probe, tmp_path / "net.pt", r"written by torch\.save.*torch\.jit\.script")


@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_refuses_a_cut_off_file(probe, save, share):
    path = save(regularized())
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    assert_refused(probe, path, "cut off")


def test_refuses_an_unknown_operator(probe, save, tmp_path):
    path = tmp_path / "custom.pt"
    with zipfile.ZipFile(save(regularized())) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"torch.gelu(", b"ops.mine.gelu("))
    assert_refused(probe, path, "cannot be loaded.*mine::gelu")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Linear(3, 3), r"holds a torch\.nn\.modules\.linear\.Linear, but only"),
        (Residual(nn.Linear(3, 3)), r"holds a .*Residual, but only"),
        (nn.Sequential(), "empty Sequential"),
        (nn.Sequential(ToDict(), FromDict()), r"layer '0' .* returns Dict\[str, Tensor\]"),
        (nn.Sequential(nn.LSTM(3, 3)), "LSTM"),
    ],
)
def test_refuses_other_models(probe, save, model, cause):
    assert_refused(probe, save(model), cause)


def test_refuses_a_frozen_model(probe, tmp_path):
    torch.jit.freeze(torch.jit.script(regularized().eval())).save(tmp_path / "net.pt")
    assert_refused(probe, tmp_path / "net.pt", "frozen")


def double_output(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return 2 * output


@scripted_or_traced
@pytest.mark.parametrize("owner", ["", "0"])
def test_never_drops_a_hook(probe, save, traced, owner):
    model = nn.Sequential(nn.Linear(3, 3))
    model.get_submodule(owner).register_forward_hook(double_output)
    assert_refused(probe, save(model, traced), "hook")
