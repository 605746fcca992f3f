"""FLAT and LAG: on the GPU if there is one, else through Triton's interpreter."""

import math
import re

import pytest
import torch
from msgspec.structs import replace

from tests.kernels.test_results import check, expected
from tests.support import DEVICE, launch, local_device, make_task, sample
from tunekit import ops
from tunekit.model import catalog
from tunekit.model.assess import picks
from tunekit.runtime import lookup
from tunekit.runtime.plan import Plan

FORWARD = ["softmax", "layernorm", "rms_norm", "add_rms_norm"]
BACKWARD = ["layernorm_backward", "rms_norm_backward", "add_rms_norm_backward"]


def task_of(kernel, shape, dtype="fp16", sms=2):
    """With few SMs, each program takes several steps."""
    return make_task(kernel, shape, dtype, replace(local_device(), sms=sms))


def flat(task, block_m=4):
    knobs = {"BLOCK_M": block_m, "programs_per_sm": 1, "num_warps": 2, "num_stages": 3}
    return task.default().replace(FLAT=True, **knobs)


def lagged(task, lag=1, block_n=256):
    config = task.default().replace(BLOCK_N=block_n, LAG=lag, num_warps=1)
    return config.replace(SPLIT=True) if "SPLIT" in config else config.replace(programs_per_sm=4)


def functions(task, config):
    return [each.function.__name__ for each in task.launches(config) if each.main]


@pytest.mark.parametrize("kernel", FORWARD + BACKWARD)
@pytest.mark.parametrize(
    ("shape", "block_m"), [((8, 9), 2), ((104, 77), 4), ((88, 77), 8), ((22, 300), 2), ((5, 8), 4)]
)
def test_flat_rows(kernel, shape, block_m):
    task = task_of(kernel, shape)
    assert functions(task, flat(task, block_m))[0].endswith("_flat")
    check(task, flat(task, block_m))


@pytest.mark.parametrize("kernel", ["softmax", "layernorm", "layernorm_backward"])
@pytest.mark.parametrize(("rows", "dtype"), [(7, "fp16"), (8, "fp32")])
def test_flat_gives_way_where_it_cannot_run(kernel, rows, dtype):
    task = task_of(kernel, (rows, 77), dtype)
    pick = next(config for config in picks(task) if not config["FLAT"])
    assert task.launches(flat(task)) == task.launches(pick)
    check(task, flat(task))


@pytest.mark.parametrize("kernel", ["softmax", "layernorm", "rms_norm"])
@pytest.mark.parametrize("block_m", [4, 8])
def test_flat_rows_do_not_leak_into_their_neighbours(kernel, block_m):
    task = task_of(kernel, (16, 13))
    tensors = sample(task)
    x = tensors["x"]
    x[1], x[3, :9], x[5], x[6, 0], x[8], x[11] = math.nan, -math.inf, x[5] - 1e3, 1e3, 999, math.nan
    launch(task, flat(task, block_m), tensors)
    # On a GPU, torch's RMSNorm makes a whole row NaN where only its infinite values should be.
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    truth = expected(task, tensors, torch.double)["y"]
    torch.testing.assert_close(tensors["y"], truth.half(), equal_nan=True, atol=1e-3, rtol=2e-3)


@pytest.mark.parametrize("kernel", [*FORWARD, "softmax_backward", *BACKWARD])
@pytest.mark.parametrize(
    ("shape", "dtype", "lag"),
    [((3, 512), "fp16", 1), ((5, 600), "fp32", 2), ((1, 301), "fp16", 9)],
)
def test_lagged_rows(kernel, shape, dtype, lag):
    """The interpreter runs one program at a time, so a backward pass finds results missing."""
    task = task_of(kernel, shape, dtype)
    check(task, lagged(task, lag))


def test_lagged_softmax_has_nan_just_where_torch_does():
    task = task_of("softmax", (6, 1500), "fp32")
    tensors = sample(task)
    x = tensors["x"]
    x[0, :1200] = x[1] = -math.inf
    x[2, 1300], x[3, 10], x[4] = math.nan, math.inf, x[4] - 1e4
    # These are the bits that mark a partial result as missing.
    x[5].view(torch.int32).fill_(-1)
    launch(task, lagged(task), tensors)
    torch.testing.assert_close(tensors["y"], x.softmax(-1), equal_nan=True)


def test_lagged_layernorm_with_a_large_offset_and_a_constant_row():
    task = task_of("layernorm", (2, 700), "fp32")
    tensors = sample(task)
    tensors["x"][0] += 1000
    tensors["x"][1] = 1000.1
    launch(task, lagged(task), tensors)
    truth = expected(task, tensors, torch.double)["y"]
    torch.testing.assert_close(tensors["y"].double(), truth, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("variant", "shape"), [(flat, (8, 77)), (lagged, (2, 300))])
@pytest.mark.parametrize(("affine", "strided"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_through_the_ops(name, variant, shape, affine, strided, strict, monkeypatch):
    rows, cols = shape
    monkeypatch.setattr(lookup, "predicted", lambda task: [variant(task)])
    wide = torch.randn(rows, cols + 3 * strided, device=DEVICE).half().requires_grad_()
    weights = [torch.randn(cols, device=DEVICE).half().requires_grad_()] * affine
    dy, results = torch.randn(shape, device=DEVICE).half(), []
    for library, dtype in (ops, torch.half), (torch.nn.functional, torch.double):
        x, *weight = (each.to(dtype) for each in (wide[:, :cols], *weights))
        y = getattr(library, name)(x, (cols,), *weight, eps=1e-5).half()
        results.append([y, *torch.autograd.grad(y, [wide, *weights], dy)])
    torch.testing.assert_close(*results, atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("kernel", "knobs", "cause"),
    [
        ("softmax", {"LAG": 2}, "LAG needs SPLIT"),
        ("softmax", {"FLAT": True}, "several whole rows"),
        ("softmax", {"FLAT": True, "BLOCK_M": 2, "REALIGN": True}, "none of"),
        ("softmax", {"programs_per_sm": 2}, "a knob of FLAT"),
        ("layernorm_backward", {"LAG": 1}, "several chunks"),
    ],
)
def test_knobs_that_do_not_go_together(kernel, knobs, cause):
    task = make_task(kernel, (64, 77))
    assert cause in task.kernel.unsupported(task.problem, task.complete(knobs), task.device)


@pytest.mark.triton_internals
@pytest.mark.parametrize("kernel", ["softmax", "layernorm_backward"])
def test_one_thread_polls_each_partial_result(kernel, pool):
    """Two that polled the same one could disagree, and then wait at different barriers."""
    task = make_task(kernel, (1024, 65536), "bf16", catalog.find("h100-sxm"))
    config = picks(task)[0]
    assert config["LAG"]
    before, *after = pool.listing(task, config, "ttgir").split("isVolatile = true")
    assert after
    for rest in after:
        slots, name = re.match(r".*x(\d+)x!tt.*, (#\w+)>", rest).groups()
        layout = re.findall(rf"^{name} = #ttg.blocked<(.*), order", before, re.MULTILINE)[-1]
        assert math.prod(map(int, re.findall(r"\d+", layout))) <= int(slots)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["softmax", "layernorm", *BACKWARD[:2]])
def test_a_row_of_more_programs_than_can_be_resident(kernel):
    """In a graph and beside a busy stream too, it ends, and always with the same bits."""
    task = make_task(kernel, (4, 2**21), "fp32", local_device())
    config = lagged(task, block_n=4096).replace(num_warps=32)
    check(task, config)
    tensors, graph, results = sample(task), torch.cuda.CUDAGraph(), []
    square, busy = torch.randn(4096, 4096, device=DEVICE), torch.cuda.Stream()
    plan = Plan(task.launches(config), list(tensors), {}, square.device, task.device.arch)
    with torch.cuda.graph(graph):
        plan(*tensors.values())
    for products in (0, 4, 4):
        with torch.cuda.stream(busy):
            for _ in range(products):
                square @ square
        graph.replay()
        results.append([tensor.clone() for tensor in tensors.values()])
    assert all(all(map(torch.equal, results[0], each)) for each in results[1:])
