"""Unedited models of torchvision, timm, transformers and peft."""

import copy
import math

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from eager import assert_same_state, assert_trains_as_eager, loss_of, sgd, train_eagerly
from torch.nn.functional import cross_entropy

import millrace

pytestmark = pytest.mark.filterwarnings("error:.*GIL")
VOCABULARY = 40
# transformers computes some losses, norms and softmaxes in float32.
FLOAT32 = 1e-5


def images(*shapes):
    return [
        (torch.randn(rows, 3, side, side, dtype=torch.float64), torch.randint(5, (rows,)))
        for rows, side in shapes
    ]


def padded(rows, length):
    tokens = torch.randint(3, VOCABULARY, (rows, length))
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
    return tokens * mask, mask, tokens.masked_fill(mask == 0, -100)


def texts(*, labels_apart=False):
    batches = []
    for rows, length in ((6, 9), (4, 13), (3, 5)):
        tokens, mask, labels = padded(rows, length)
        labels = padded(rows, length - 2)[2] if labels_apart else labels
        batches.append(({"input_ids": tokens, "attention_mask": mask, "labels": labels}, None))
    return batches


def gpt2(dropout=0.0):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=32, n_embd=16, n_layer=2, n_head=2, **rates
    )
    return transformers.GPT2LMHeadModel(config).double()


def lora_llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).double()


def bert():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.BertForMaskedLM(config).double()


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=4,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config).double()


def opt():
    config = transformers.OPTConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        ffn_dim=24,
        word_embed_proj_dim=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        dropout=0.0,
    )
    return transformers.OPTForCausalLM(config).double()


def resnet18():
    return torchvision.models.resnet18(num_classes=5).double()


def efficientnet_b0():
    options = {"num_classes": 5, "dropout": 0.0, "stochastic_depth_prob": 0.0}
    return torchvision.models.efficientnet_b0(**options).double()


def vit():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes).double()


CASES = {
    resnet18: (lambda: images((12, 32), (9, 40)), cross_entropy, 1e-9),
    efficientnet_b0: (lambda: images((12, 40), (9, 64)), cross_entropy, 1e-9),
    vit: (lambda: images((6, 16), (4, 16), (3, 16)), cross_entropy, 1e-9),
    gpt2: (texts, "model", FLOAT32),
    lora_llama: (texts, "model", FLOAT32),
    bert: (texts, "model", 1e-9),
    t5: (lambda: texts(labels_apart=True), "model", FLOAT32),
    opt: (texts, "model", FLOAT32),
}


@pytest.mark.parametrize("make", CASES)
def test_three_stages_equal_eager_training(make):
    make_batches, loss, tolerance = CASES[make]
    # A whole batch is the harder reference, but batch norm sees micro-batches.
    parts = 3 if make in (resnet18, efficientnet_b0) else 1
    pipeline = assert_trains_as_eager(
        make(), make_batches(), loss, parts=parts, tolerance=tolerance, stages=3, microbatches=3
    )
    assert pipeline.plan.stages == 3


def test_mobilenet_is_compiled_and_rounds_no_worse_than_pytorch():
    model = torchvision.models.mobilenet_v3_small(num_classes=5, dropout=0.0)
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    ((inputs, labels),) = images((8, 64))
    batch = (inputs.float(), labels)
    options = {"schedule": "1f1b", "microbatches": 1, "balance": [60, -1], "devices": "cpu"}
    with millrace.Pipeline(
        model, batch, loss=cross_entropy, optimizer=sgd(model), **options
    ) as pipeline:
        pipeline.push(*batch)
        pipeline.drain()
        stages = pipeline.stats().stages
    assert [(each.compiled_passes, each.compile_obstacle) for each in stages] == [(1, "")] * 2
    train_eagerly(stock, [batch], cross_entropy)
    train_eagerly(exact, [(batch[0].double(), labels)], cross_entropy)

    def error_of(other):
        pairs = zip(other.parameters(), exact.parameters(), strict=True)
        return torch.cat([(a - b).flatten() for a, b in pairs]).norm()

    # A number that rounding moves across an activation's corner costs more than all other rounding.
    assert error_of(model) <= max(4 * error_of(stock), 1e-3)


@pytest.mark.parametrize("make", CASES)
def test_online_learns(make):
    make_batches, loss, _ = CASES[make]
    model, batch = make(), make_batches()[0]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    options = {"loss": loss, "optimizer": optimizer, "balance": [12, 12, -1], "devices": "cpu"}
    before = loss_of(model, loss, *batch).item()
    with millrace.Pipeline(model, batch, **options) as pipeline:
        for _ in range(8):
            pipeline.push(*batch)
    assert loss_of(model, loss, *batch).item() < before


def test_a_loss_of_ones_own_on_a_model_with_a_cache_is_exact():
    def next_token_loss(output, labels):
        return cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    batches = [(inputs, inputs.pop("labels")) for inputs, _ in texts()]
    assert_trains_as_eager(gpt2(), batches, next_token_loss, stages=3, microbatches=3)


@pytest.fixture(scope="module")
def with_dropout():
    """A model, batches, and the weights that one stage trains them to."""
    torch.manual_seed(0)
    model, batches = gpt2(0.2), texts()
    return model, batches, trained(model, batches, schedule="sequential")


def trained(model, batches, **options):
    model = copy.deepcopy(model)
    options |= {"loss": "model", "optimizer": sgd(model), "microbatches": 2, "devices": "cpu"}
    with millrace.Pipeline(model, batches[0], **options) as pipeline:
        for inputs, _ in batches:
            pipeline.push(inputs)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "gpipe", "balance": [1, 7, 3, -1], "recompute": True},
        {"schedule": "zbv", "balance": [3, 6, 4, 7, 2, -1], "clip_norm": 1e9},
        {"schedule": "v-half", "balance": [5, 5, 9, -1], "replicas": 2},
        {"schedule": "zero-bubble", "balance": [6, 9, -1]},
        {"schedule": "interleaved", "balance": [5, 5, 9, -1], "replicas": 2},
    ],
    ids=lambda options: options["schedule"],
)
def test_dropout_and_tied_weights_do_not_depend_on_the_cut_or_the_schedule(with_dropout, options):
    model, batches, expected = with_dropout
    assert_same_state(trained(model, batches, **options), expected)


def test_dropout_follows_the_users_mode(with_dropout):
    model, batches, with_masks = with_dropout
    model = copy.deepcopy(model).eval()
    twin = copy.deepcopy(model)
    train_eagerly(twin, batches, "model")
    assert not twin.lm_head.weight.allclose(with_masks.lm_head.weight)

    options = {"loss": "model", "schedule": "1f1b", "balance": [9, -1], "devices": "cpu"}
    with millrace.Pipeline(model, batches[0], optimizer=sgd(model), **options) as pipeline:
        for inputs, _ in batches:
            pipeline.push(inputs)
        assert_same_state(pipeline.weights(), twin, FLOAT32)
        model.train()
        evaluated, expected = pipeline.evaluate(inputs), twin(**inputs)
        torch.testing.assert_close(evaluated.output.logits, expected.logits, rtol=0, atol=FLOAT32)
        assert math.isclose(evaluated.output.loss, expected.loss.item(), rel_tol=FLOAT32)
        pipeline.push(inputs)
        pipeline.drain()
        assert not math.isclose(pipeline.results()[-1].loss, evaluated.loss, rel_tol=FLOAT32)


def test_autocast_equals_eager_autocast():
    model, (inputs, _) = lora_llama().float(), texts()[0]
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(**inputs).logits
    options = {"autocast_bfloat16": True, "balance": [20, -1], "devices": "cpu", "microbatches": 1}
    with millrace.Pipeline(model, (inputs, None), loss="model", **options) as pipeline:
        pipeline.push(inputs)
        torch.testing.assert_close(pipeline.pop().output.logits, expected)
