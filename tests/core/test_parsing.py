import copy
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_task
from tunekit import Config, InputError
from tunekit.core.config import parse_pairs
from tunekit.core.problem import parse_dtype, parse_shape


@pytest.mark.parametrize(
    "shape",
    [
        "4x8",
        "4X8",
        "4×8",
        "4,8",
        "4 8",
        " 4 x 8 ",
        "(4, 8)",
        [4, 8],
        torch.Size([4, 8]),
        np.array([4, 8]),
    ],
)
def test_shape_spellings(shape):
    assert parse_shape(shape, ("ROWS", "COLS"), (1, 1)) == (4, 8)


@pytest.mark.parametrize(
    "shape",
    [
        "4096",
        "0x5",
        "-1x8",
        "axb",
        "",
        "4x",
        "4xx8",
        "4.0x8",
        "1x2x3",
        "9" * 5000 + "x1",
        4,
        (4.0, 8),
        (True, 8),
    ],
    ids=lambda shape: str(shape)[:12],
)
def test_bad_shapes_name_the_form(shape):
    with pytest.raises(InputError, match="expected ROWSxCOLS") as caught:
        parse_shape(shape, ("ROWS", "COLS"), (1, 1))
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["bf16", "BF16", "bfloat16", "torch.bfloat16", torch.bfloat16]),
        ("float16", ["fp16", "half", "Float16", torch.half]),
        ("float32", ["fp32", "float", "TORCH.FLOAT32", torch.float32]),
    ],
)
def test_dtype_spellings(name, spellings):
    assert {parse_dtype(spelling) for spelling in spellings} == {name}


def test_options_have_defaults_and_any_case():
    problem = make_task("gemm", "8x8x8", "fp32", Layout="NN", bias=True).problem
    expected = {"layout": "nn", "batch": 1, "bias": True, "activation": "none", "precision": "ieee"}
    assert problem.options == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layot": "nn"}, "Did you mean layout"),
        ({"layout": "xy"}, "nt, nn, tn, tt"),
        ({"batch": 0}, "batch must be a whole number from 1"),
        ({"batch": True}, "batch must be a whole number from 1"),
        ({"bias": 2}, "false, true"),
        ({"precision": "tf32"}, "is for float32"),
        ({"layout": "nn", "LAYOUT": "tt"}, "given twice"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        make_task("gemm", "8x8x8", "bf16", **options)


def test_a_card_without_bf16_defaults_to_fp16():
    assert make_task("softmax", device="t4").problem.dtype == "float16"


values = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.sampled_from(["tiled", "x"])


@given(st.dictionaries(st.sampled_from(["BLOCK_M", "num_warps", "variant"]), values))
def test_a_config_survives_every_form(pairs):
    config = Config(pairs)
    assert parse_pairs([str(config)]) == config
    assert eval(repr(config)) == config
    assert json.loads(json.dumps(config)) == pairs
    for twin in (pickle.loads(pickle.dumps(config)), copy.deepcopy(config)):
        assert {config: 1}[twin] == 1


def test_a_config_is_frozen():
    config = Config(a=1)
    with pytest.raises(TypeError):
        config["a"] = 2
    assert config.replace(a=2) == {"a": 2}
    assert config == {"a": 1}


@pytest.mark.parametrize("text", ["a", "a=", "=1", "a=1,a=2"])
def test_bad_pairs(text):
    with pytest.raises(InputError):
        parse_pairs([text])
