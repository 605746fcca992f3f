"""Under the strict switch, so that every result is a Triton kernel's."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.compare import FLOATS, TORCHS, assert_as_good, check, randn
from tests.support import DEVICE
from tunekit import ops
from tunekit.runtime.plan import Plan

pytestmark = pytest.mark.usefixtures("strict")
# The bound leaves fp32 one ulp for a sum in another order, which a few values can exceed by chance.
NARROW = st.sampled_from(FLOATS[1:])


@st.composite
def views(draw, shape, dtype):
    """A tensor of this shape that is dense, permuted, sliced, offset or expanded."""
    shape = list(shape)
    kind = draw(st.sampled_from(["dense", "permuted", "sliced", "stepped", "offset", "expanded"]))
    seed = draw(st.integers(0, 1000))
    if kind == "dense" or not shape:
        return randn(*shape, dtype=dtype, seed=seed)
    if kind == "permuted":
        order = draw(st.permutations(range(len(shape))))
        stored = randn(*(shape[axis] for axis in order), dtype=dtype, seed=seed)
        return stored.permute([order.index(axis) for axis in range(len(shape))])
    if kind == "sliced":
        return randn(*shape[:-1], shape[-1] + 8, dtype=dtype, seed=seed)[..., : shape[-1]]
    if kind == "stepped":
        return randn(*shape[:-1], 2 * shape[-1], dtype=dtype, seed=seed)[..., ::2]
    if kind == "offset":
        return randn(math.prod(shape) + 1, dtype=dtype, seed=seed)[1:].view(shape)
    return randn(1, *shape[1:], dtype=dtype, seed=seed).expand(shape)


sizes = st.sampled_from([1, 2, 3, 8, 17, 40])


@given(st.lists(sizes, max_size=3), NARROW, st.data())
def test_softmax_of_any_shape_and_strides(shape, dtype, data):
    dim = data.draw(st.integers(-max(len(shape), 1), max(len(shape), 1) - 1))
    check(ops.softmax, data.draw(views(shape, dtype)), dim)


@given(
    st.lists(sizes, max_size=2), st.sampled_from([(8,), (300,), (4, 6), (17,)]), NARROW, st.data()
)
def test_layer_norm_of_any_shape_and_strides(batch, row, dtype, data):
    weight, bias = (data.draw(st.none() | views(row, dtype)) for _ in range(2))
    check(ops.layer_norm, data.draw(views([*batch, *row], dtype)), row, weight, bias)


@settings(max_examples=25)
@given(
    st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,))]),
    sizes,
    sizes,
    sizes,
    NARROW,
    st.data(),
)
def test_matmul_of_any_shape_and_strides(batches, m, n, k, dtype, data):
    a, b = (
        data.draw(views([*batches[0], m, k], dtype)),
        data.draw(views([*batches[1], k, n], dtype)),
    )
    check(ops.matmul, a, b)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cols", [1, 300, 768, 70001])
def test_row_widths(cols, dtype):
    x = randn(3, cols, dtype=dtype)
    check(ops.softmax, x, -1)
    if cols > 1:
        check(
            ops.layer_norm, x, (cols,), randn(cols, dtype=dtype), randn(cols, dtype=dtype, seed=1)
        )


def test_layer_norm_of_one_column_is_the_bias():
    bias = randn(1, seed=1)
    assert torch.equal(ops.layer_norm(randn(3, 1), (1,), randn(1), bias), bias.expand(3, 1))


@pytest.mark.parametrize("dim", [0, 1, -2])
def test_softmax_over_an_inner_axis(dim):
    check(ops.softmax, randn(2, 5, 3, 4, dtype=torch.half), dim)


@pytest.mark.parametrize(
    ("source", "target"), [(torch.half, torch.float32), (torch.float32, torch.half)]
)
def test_softmax_dtype(source, target):
    check(ops.softmax, randn(4, 33, dtype=source), -1, dtype=target)


def test_softmax_has_nan_just_where_torch_does():
    x = randn(5, 6000, dtype=torch.half)
    x[0, :5000] = x[1] = -math.inf
    x[2, 7], x[3, 10] = math.nan, math.inf
    check(ops.softmax, x, -1)


def test_layer_norm_of_offset_and_constant_rows():
    x = randn(4, 300) + 1000
    x[1] = 1000.1
    arguments = x, (300,), randn(300), randn(300, seed=1)
    truth = TORCHS[ops.layer_norm](x.double(), (300,), *(t.double() for t in arguments[2:]))
    assert_as_good(ops.layer_norm(*arguments), TORCHS[ops.layer_norm](*arguments), truth)


def test_layer_norm_with_an_outlier_in_its_first_column():
    x, weight = randn(4, 4096), torch.ones(4096, device=DEVICE)
    x[:, 0], weight[0] = 3e3, 1e-3
    truth = TORCHS[ops.layer_norm](x.double(), (4096,), weight.double())
    assert_as_good(
        ops.layer_norm(x, (4096,), weight), TORCHS[ops.layer_norm](x, (4096,), weight), truth
    )


def test_a_shared_matrix_gets_one_gradient_and_not_one_for_each_batch(monkeypatch):
    sizes, call = [], Plan.__call__

    def spy(plan, *inputs):
        outputs = call(plan, *inputs)
        sizes.append(outputs[0].numel())
        return outputs

    monkeypatch.setattr(Plan, "__call__", spy)
    weight = randn(16, 16).requires_grad_()
    ops.matmul(weight, randn(8, 16, 2)).sum().backward()
    assert sizes == [8 * 16 * 2, 16 * 16]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((7, 1001), (1001, 9)),
    ],
)
def test_matmul_shape_rules(a, b):
    check(ops.matmul, randn(*a, dtype=torch.half), randn(*b, dtype=torch.half, seed=1))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_linear(activation, dtype):
    x, weight, bias = (
        randn(2, 9, 64, dtype=dtype),
        randn(24, 64, dtype=dtype) / 8,
        randn(24, dtype=dtype),
    )
    check(ops.linear, x, weight, bias, activation=activation)


def test_linear_of_a_vector_and_without_bias():
    check(ops.linear, randn(16, dtype=torch.half), randn(5, 16, dtype=torch.half))
    check(ops.linear, randn(3, 16, dtype=torch.half), randn(16, dtype=torch.half))


def test_shapes_with_a_zero():
    check(ops.softmax, randn(0, 5), -1)
    check(ops.layer_norm, randn(0, 5), (5,), randn(5), randn(5))
    check(ops.matmul, randn(0, 4), randn(4, 3))
    assert torch.equal(ops.matmul(randn(2, 0), randn(0, 3)), torch.zeros(2, 3, device=DEVICE))
    assert torch.equal(ops.linear(randn(2, 0), randn(3, 0), randn(3)), randn(3).expand(2, 3))


def test_a_misaligned_view_after_an_aligned_call():
    flat, weight = randn(64 * 64 + 1, dtype=torch.half), randn(64, 64, dtype=torch.half)
    for x in (flat[:-1].view(64, 64), flat[1:].view(64, 64)):
        check(ops.softmax, x, -1)
        check(ops.layer_norm, x, (64,), weight[0])
        check(ops.matmul, x, weight)


@pytest.mark.parametrize("op", [ops.softmax, ops.layer_norm, ops.matmul])
def test_gradients_of_stride_zero_and_shared_by_branches(op):
    second = {ops.softmax: -1, ops.layer_norm: (16,), ops.matmul: randn(16, 16)}[op]

    def grads(function):
        x = randn(4, 16).requires_grad_()
        function(x, second).sum().backward()
        shared = randn(4, 16, seed=5)
        (function(x, second) + function(2 * x, second)).backward(shared)
        return x.grad, shared

    torch.testing.assert_close(grads(op), grads(TORCHS[op]))


def test_matmul_into_out():
    a, b = randn(2, 8, 8), randn(8, 8)
    for out in (torch.empty(0, device=DEVICE), randn(2, 8, 8).mT, randn(2, 8, 8), a):
        expected, version = a @ b, out._version
        assert ops.matmul(a, b, out=out) is out
        assert out._version > version
        torch.testing.assert_close(out, expected)


def test_a_weights_gradient_is_stored_as_the_weight_is():
    weight = randn(24, 16).requires_grad_()
    [grad] = torch.autograd.grad(ops.linear(randn(8, 16), weight).sum(), weight)
    assert grad.is_contiguous()


def test_autocast_gives_torchs_dtypes():
    def run(softmax, layer_norm, linear):
        x, weight = randn(4, 16).requires_grad_(), randn(16, 16).requires_grad_()
        with torch.autocast(DEVICE, torch.half):
            hidden = linear(x, weight, weight[0])
            outputs = hidden, softmax(hidden, -1), layer_norm(hidden, (16,), weight[1], weight[2])
        loss = sum((output.float() * randn(4, 16, seed=3)).sum() for output in outputs)
        return *outputs, *torch.autograd.grad(loss, (x, weight))

    three = ops.softmax, ops.layer_norm, ops.linear
    torch.testing.assert_close(run(*three), run(*map(TORCHS.get, three)), rtol=2e-2, atol=2e-2)


def test_inference_mode():
    with torch.inference_mode():
        x = randn(4, 16)
        torch.testing.assert_close(ops.linear(ops.softmax(x), x), x.softmax(-1) @ x.T)
