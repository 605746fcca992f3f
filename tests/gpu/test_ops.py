"""What only a GPU can show of the ops."""

import threading

import pytest
import torch

from tests.ops.compare import TORCHS, randn
from tunekit import ops

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("strict")]


def chain(x, weight, softmax=ops.softmax, layer_norm=ops.layer_norm, linear=ops.linear):
    return softmax(linear(layer_norm(x, x.shape[-1:]), weight), -1)


def torch_chain(x, weight):
    return chain(x, weight, *map(TORCHS.get, (ops.softmax, ops.layer_norm, ops.linear)))


def operands(cols):
    return randn(256, cols, dtype=torch.half), randn(cols, cols, dtype=torch.half) / 32


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-5)


def test_capture_on_the_first_call():
    x, weight = operands(328)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(x, weight)
    x.copy_(x.flip(0))
    graph.replay()
    assert_near(y, torch_chain(x, weight))


def test_a_side_stream():
    x, weight = operands(256)
    chain(x, weight)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        y = chain(late.copy_(x), weight)
    torch.cuda.synchronize()
    assert_near(y, torch_chain(x, weight))


def test_a_thread_that_has_not_used_cuda():
    x, weight = randn(1024, 1024, dtype=torch.half), randn(1024, 1024, dtype=torch.half, seed=1)
    results = [ops.matmul(x, weight).cpu()]
    thread = threading.Thread(target=lambda: results.append(ops.matmul(x, weight).cpu()))
    thread.start()
    thread.join()
    assert torch.equal(*results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    x, weight = (tensor.to("cuda:1") for tensor in operands(256))
    assert_near(chain(x, weight), torch_chain(x, weight))


def test_tf32_only_where_torch_allows_it():
    a, b = randn(512, 512), randn(512, 512, seed=1)
    errors = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (ops.matmul(a, b) - a.double() @ b.double()).abs().max()
    assert errors["highest"] < 1e-3 < errors["high"] < 0.2


def test_70000_batches():
    a, b = randn(70000, 2, 8, dtype=torch.half), randn(70000, 8, 3, dtype=torch.half)
    torch.testing.assert_close(ops.matmul(a, b), (a.float() @ b.float()).half())


def test_gradients_are_the_same_on_every_run():
    x, weight = randn(8192, 768, dtype=torch.half), randn(256, 768, dtype=torch.half) / 32
    leaves = [t.requires_grad_() for t in (x, weight, randn(768, dtype=torch.half))]

    def grads():
        y = ops.linear(ops.layer_norm(x, (768,), leaves[2]), weight)
        return torch.autograd.grad(y, leaves, y.detach() / 64)

    first = grads()
    assert all(all(map(torch.equal, first, grads())) for _ in range(20))


@pytest.mark.parametrize(
    "name", ["softmax", "nn.functional.layer_norm", "matmul", "nn.functional.linear"]
)
def test_torchs_own_samples(name, monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db

    # Some samples are outside what the kernels cover, and must then go to torch.
    monkeypatch.delenv("TUNEKIT_STRICT")
    op = getattr(ops, name.rpartition(".")[2])
    infos = [info for info in op_db if info.name == name]
    samples = [
        s for info in infos for s in info.sample_inputs("cuda", torch.float32, requires_grad=True)
    ]
    assert samples
    for sample in samples:
        given = (sample.input, *sample.args, *sample.kwargs.values())
        leaves = [each for each in given if torch.is_tensor(each) and each.requires_grad]
        ours, theirs = (f(sample.input, *sample.args, **sample.kwargs) for f in (op, TORCHS[op]))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        grads = (torch.autograd.grad(y, leaves, theirs.detach().cos()) for y in (ours, theirs))
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
