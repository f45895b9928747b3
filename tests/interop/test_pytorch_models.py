"""Whole models under our transforms, against the same models in eager PyTorch."""

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal, require

torch = require("torch")
nn = torch.nn


def first(output):
    return output if hasattr(output, "shape") else output[0]


def loss(output):
    return first(output).sin().sum()


def check(model, *arrays, names=(), tol=2e-5):
    """Compare the output for a batch, and the gradients for each example of it."""
    split = len(arrays) - len(names)

    def call(params, *inputs):
        keywords = dict(zip(names, inputs[split:], strict=True))
        return jt.func.functional_call(model, params, inputs[:split], keywords)

    def reference(*inputs):
        return model(*inputs[:split], **dict(zip(names, inputs[split:], strict=True)))

    params = {name: jt.as_tensor(p) for name, p in model.named_parameters()}
    ours, theirs = [jt.tensor(a) for a in arrays], [torch.tensor(a) for a in arrays]
    output, want = jt.jit(call)(params, *ours), reference(*theirs)
    assert type(output) is type(want) or isinstance(output, jt.Tensor)
    assert isinstance(first(output), jt.Tensor)
    assert_close(first(output), first(want), tol)

    gradient = jt.grad(lambda params, *xs: loss(call(params, *(x[None] for x in xs))))
    got = jt.jit(jt.vmap(gradient, (None, *[0] * len(arrays))))(params, *ours)
    for i in range(len(arrays[0])):
        value = loss(reference(*(x[i : i + 1] for x in theirs)))
        expected = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        assert_close([g.numpy()[i] for g in got.values()], expected, 10 * tol)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def transformers():
    return require("transformers")


@pytest.mark.parametrize("training", [False, True])
def test_convolution_with_batch_norm(training):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2))
    model(torch.randn(4, 2, 6, 6))
    if training:  # as in PyTorch, the examples cannot all update one running mean
        with pytest.raises(RuntimeError, match="per-example value"):
            check(model.train(), normal(2, 2, 6, 6))
        torch.func.replace_all_batch_norm_modules_(model)
    check(model.train(training), normal(2, 2, 6, 6))


def test_lstm():
    model = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True, proj_size=2)
    check(model, normal(2, 5, 3))


def test_gru():
    check(nn.GRU(3, 4, batch_first=True), normal(2, 5, 3))


def test_transformer_encoder_layer():
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    padding = np.arange(4) >= np.array([[4], [2]])
    check(model, normal(2, 4, 8), padding, names=["src_key_padding_mask"])


def test_transformer_with_masks_that_are_traced():
    model = nn.Transformer(4, 2, 1, 1, 4, batch_first=True).eval()
    x, padding = normal(2, 3, 4), np.arange(3) >= np.array([[3], [2]])
    masks = {"tgt_mask": ~np.tri(3, dtype=bool), "src_key_padding_mask": padding}
    got = jt.jit(lambda masks: jt.func.functional_call(model, {}, (x, x), masks))(masks)
    assert_close(got, model(*[torch.tensor(x)] * 2, **jax.tree.map(torch.tensor, masks)), 2e-5)


TOKENS = np.array([[3, 1, 4, 1], [5, 9, 0, 0]])
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])


def gpt2(transformers):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def test_gpt2_with_its_tied_embedding(transformers):
    check(gpt2(transformers), TOKENS, MASK, names=["attention_mask"])


def test_bert(transformers):
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "initializer_range": 0.3}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertForSequenceClassification(config).eval()
    check(model, TOKENS, MASK, names=["attention_mask"])


def test_mixture_of_experts(transformers):
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "initializer_range": 0.3}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    config = transformers.MixtralConfig(**sizes, **counts, num_hidden_layers=1)
    check(transformers.MixtralForCausalLM(config).eval(), TOKENS, MASK, names=["attention_mask"])


def test_resnet(transformers):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    check(transformers.ResNetForImageClassification(config).eval(), normal(2, 3, 12, 12))


def test_model_output_and_its_cache_leave_vmap_and_jit(transformers):
    model = gpt2(transformers)
    run = lambda ids, mask: jt.func.functional_call(
        model, {}, ids[None], {"attention_mask": mask[None]}
    )
    output = jt.jit(jt.vmap(run))(jt.tensor(TOKENS), jt.tensor(MASK))
    want = model(torch.tensor(TOKENS), attention_mask=torch.tensor(MASK))
    assert type(output) is type(want) and list(output) == list(want)
    assert output.logits is output["logits"] and output.loss is None
    assert_close(output.logits[:, 0], want.logits)
    assert_close(output[1].layers[0].keys[:, 0], want[1].layers[0].keys)


def test_hooks_that_a_model_installs_on_first_use_do_not_pile_up(transformers):
    model, ids = gpt2(transformers), TOKENS[:1]
    run = lambda ids: jt.func.functional_call(model, {}, ids, {"output_hidden_states": True})
    for _ in range(2):
        got = jt.jit(run)(ids).hidden_states
    assert_close(got, model(torch.tensor(ids), output_hidden_states=True).hidden_states)
