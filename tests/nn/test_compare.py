import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import tunekit
from tests.support import DEVICE
from tunekit import compare
from tunekit.nn._patch import patch_settings


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.norm = nn.LayerNorm(8)
        self.register_buffer("seen", torch.zeros(1))
        self.register_buffer("expanded", torch.ones(1, device=DEVICE).expand(4))
        self.length = 0

    def forward(self, x):
        self.seen, self.length = self.seen + 1, self.length + 1
        return self.norm(self.body(x))


@pytest.fixture
def net():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return Net().to(DEVICE)


def train(model):
    x = torch.randn(4, 8, device=DEVICE) * random.random() + np.random.rand()
    loss = (model(x) * x).sum()
    loss.backward()
    return loss


def train_and_update(model):
    loss = train(model)
    for parameter in model.parameters():
        parameter.data = parameter.data - 0.1 * parameter.grad
        parameter.data.mul_(0.9)
    model.zero_grad(set_to_none=False)
    return {"loss": loss.item()}


def is_patched(model):
    return patch_settings(model) is not None


def state(model):
    tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
    return (
        [t if t is None else (id(t), t.data_ptr(), t.tolist()) for t in tensors],
        [(type(m), m.training, patch_settings(m), sorted(vars(m))) for m in model.modules()],
        model.length,
        (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        torch.get_rng_state().tolist(),
        DEVICE == "cuda" and torch.cuda.get_rng_state().tolist(),
    )


def test_both_sides_start_from_the_same_weights_and_random_numbers(net):
    result = compare(net, train_and_update, rounds=1)
    assert result.outputs["output.loss"].relative < 1e-5
    assert list(result.gradients) == [name for name, _ in net.named_parameters()]
    assert result.gradients["body.0.weight"].relative < 1e-4
    assert result.speedup == result.unpatched.time_ms / result.patched.time_ms


def test_the_sides_take_turns(net):
    seen = []
    compare(net, lambda model: seen.append(patch_settings(model)), logits=False, rounds=2)
    assert seen == ([None] * 4 + [{"logits": False}] * 4) * 2
    compare(tunekit.patch(net, logits=False), lambda model: seen.append(patch_settings(model)))
    assert seen[-1] == {"logits": False}


def by_hand(net):
    net.norm = tunekit.nn.LayerNorm(8, device=DEVICE)


@pytest.mark.parametrize("fails_at", [None, 1, 6])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda net: None,
        train,
        lambda net: tunekit.patch(net, logits=False),
        lambda net: tunekit.patch(net.norm),
        by_hand,
    ],
    ids=["plain", "with gradients", "patched", "partly patched", "built by hand"],
)
def test_the_model_is_left_as_it_was_found(net, prepare, fails_at):
    prepare(net)
    before, calls = state(net), []

    def step(model):
        calls.append(train_and_update(model.train()))
        model.eval()
        if len(calls) == fails_at:
            raise KeyboardInterrupt

    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            compare(net, step, rounds=1)
    else:
        compare(net, step, rounds=1)
    assert state(net) == before


def test_a_graph_from_before_can_still_run_backward():
    model, x = nn.LayerNorm(8, device=DEVICE), torch.randn(2, 8, device=DEVICE)
    twin, loss = copy.deepcopy(model), model(x).square().sum()
    compare(model, lambda m: m(x).sum().backward(), rounds=1)
    loss.backward()
    twin(x).square().sum().backward()
    assert torch.equal(model.weight.grad, twin.weight.grad)


def test_gradients_that_differ_show_though_the_step_clears_them(net):
    def step(model):
        (model.norm.weight.sum() * (1.5 if is_patched(model) else 1)).backward()
        model.zero_grad(set_to_none=False)

    result = compare(net, step, rounds=1)
    assert {k: (d.relative, d.max_abs) for k, d in result.gradients.items()} == {
        "norm.weight": (0.5, 0.5)
    }
    assert "5.0e-01 relative, at most 5.0e-01, in norm.weight" in str(result)


def test_outputs_of_every_kind(net):
    def step(model):
        on = is_patched(model)
        return {
            "masked": torch.tensor([-math.inf, math.nan, 4.0 + on]),
            "broken": torch.tensor(math.nan if on else 1.0),
            "logits": None if on else torch.ones(2),
            "rest": (torch.ones(1 + on), "text", np.float32(2), torch.empty(0), object()),
        }

    outputs = compare(net, step, rounds=1).outputs
    assert {name: str(each) for name, each in outputs.items()} == {
        "output.masked": "2.5e-01 relative, at most 1.0e+00",
        "output.broken": "infinite or NaN on one side only",
        "output.logits": "only unpatched",
        "output.rest[0]": "shape (1,) became (2,)",
        "output.rest[1]": "equal",
        "output.rest[2]": "equal",
        "output.rest[3]": "equal",
    }


def test_on_a_cpu_peak_memory_is_unknown():
    result = compare(nn.LayerNorm(8), lambda model: None, rounds=1)
    assert (result.unpatched.peak_bytes, result.patched.peak_bytes) == (None, None)
    assert str(result).splitlines()[2].split() == ["peak", "memory,", "MiB", "unknown", "unknown"]


@pytest.mark.gpu
def test_the_backups_take_no_gpu_memory():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.LayerNorm(4096)).cuda()
    allocated = []

    def step(model):
        allocated.append(torch.cuda.memory_allocated())
        return torch.zeros(2**20, device="cuda")

    before = torch.cuda.memory_allocated()
    result = compare(model, step, rounds=1)
    assert max(allocated) < before + 2**20
    # The allocator does not split a cached block that is at most 1 MiB too large.
    for run in (result.unpatched, result.patched):
        assert 2**22 <= run.peak_bytes <= 2**22 + 2**20


@pytest.mark.parametrize(
    ("model", "step", "rounds", "words"),
    [
        ("net", train, 1, "expected a torch.nn.Module"),
        (nn.LayerNorm(8), torch.ones(1), 1, "step must be a function"),
        (nn.LazyLinear(8), train, 1, "lazy parameters"),
        (nn.LayerNorm(8), train, 0, "rounds"),
    ],
)
def test_bad_input(model, step, rounds, words):
    with pytest.raises(tunekit.InputError, match=words):
        compare(model, step, rounds=rounds)


def test_a_language_model_with_its_loss_fused():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    tokens = torch.randint(64, (1, 4), device=DEVICE)

    def step(model):
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        return output

    result = compare(model, step, logits=False, rounds=1)
    assert result.outputs["output.loss"].relative < 1e-5
    assert result.outputs["output.logits"].mismatch == "only unpatched"
    assert max(each.relative for each in result.gradients.values()) < 1e-4
    assert not is_patched(model)
    assert step(model).logits.shape == (1, 4, 64)
