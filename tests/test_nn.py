import copy
import pickle

import pytest
import torch
from torch import nn

import tunekit
from tests.ops.compare import assert_as_good, randn
from tests.support import DEVICE


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), Doubled(8, 8), nn.Softmax(-1)
    )
    model[2].weight = model[0].weight
    return model.to(DEVICE)


def test_patching_changes_classes_and_nothing_else(strict):
    model, x, seen = build(), randn(4, 8), []
    model[1].register_forward_hook(lambda *_: seen.append(1))
    before, parameters, keys = model(x), list(model.parameters()), list(model.state_dict())
    classes = [type(module) for module in model]

    assert tunekit.patch(tunekit.patch(model)) is model
    ours = tunekit.nn
    assert [type(m) for m in model] == [
        ours.Linear,
        ours.LayerNorm,
        ours.Linear,
        Doubled,
        ours.Softmax,
    ]
    assert all(isinstance(module, old) for module, old in zip(model, classes, strict=True))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(model(x), before)
    assert len(seen) == 2

    assert tunekit.unpatch(model) is model
    assert [type(module) for module in model] == classes


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_patched_model_can_be_copied(clone):
    model = tunekit.patch(build())
    twin = clone(model)
    assert type(twin[0]) is tunekit.nn.Linear
    assert twin[2].weight is twin[0].weight is not model[0].weight
    assert torch.equal(twin(randn(4, 8)), model(randn(4, 8)))


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4)])
def test_softmax_without_a_dim(shape):
    torch.testing.assert_close(tunekit.nn.Softmax()(randn(*shape)), nn.Softmax()(randn(*shape)))


def test_unpatching_reaches_a_module_that_was_parametrized_since():
    module = nn.utils.parametrizations.weight_norm(tunekit.patch(nn.Linear(4, 4)))
    assert type(tunekit.unpatch(module)).forward is nn.Linear.forward


def test_only_modules_are_patched():
    with pytest.raises(tunekit.InputError, match="not a dict"):
        tunekit.patch({})


def test_pretrained_distilbert_gives_the_same_logits(strict):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    tokens = torch.tensor([[101, 2023, 3185, 2001, 2204, 102], [101, 2023, 3185, 2001, 2919, 102]])
    with torch.no_grad():
        truth = copy.deepcopy(model).double()(tokens).logits.to(DEVICE)
        model, tokens = model.to(DEVICE, torch.half), tokens.to(DEVICE)
        torchs = model(tokens).logits
        assert_as_good(tunekit.patch(model)(tokens).logits, torchs, truth)
