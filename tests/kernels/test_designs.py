"""The designs in scripts/designs give the built-in kernels' results."""

import pytest
import torch
from msgspec.structs import replace

from scripts.designs import flat_rows, pieces, realigned, shared_rows, split_wave, wide_rows
from scripts.designs.__main__ import DESIGNS
from tests.kernels.test_results import check
from tests.support import DEVICE, launch, local_device, sample
from tunekit.core.config import Config
from tunekit.core.problem import Problem
from tunekit.model import catalog

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and local_device().arch.sm < 90, reason="the designs are for Hopper"
)


def each(designs):
    return pytest.mark.parametrize("design", designs, ids=lambda d: f"{d.name}-{d.kernel}")


def task_of(design, *shape, sms=2, **options):
    device = replace(local_device(), sms=sms)
    return design.task(Problem(shape, "float16", Config(options)), device)


@each(DESIGNS)
def test_a_design_compiles_for_hopper_with_wide_loads(design, pool):
    task = design.task(design.problems[0], catalog.find("h100-sxm"))
    build = pool.submit(task, next(design.configs(task.problem, task.device))).result()
    assert build.status == "ok", build.reason
    assert build.usage.load_width_bytes == 16


@each(flat_rows.DESIGNS)
@pytest.mark.parametrize(("rows", "cols"), [(8, 9), (104, 77), (24, 197), (16, 24)])
def test_flat_rows(design, rows, cols):
    config = Config(VECTORS=256, programs_per_sm=1, num_warps=4, num_stages=3)
    check(task_of(design, rows, cols), config)


def test_flat_rows_do_not_leak_into_their_neighbours():
    task = task_of(flat_rows.DESIGNS[0], 8, 13)
    tensors = sample(task)
    x = tensors["x"]
    x[1], x[3, :9], x[5], x[6, 0] = torch.nan, -torch.inf, x[5] - 1e3, 1e3
    launch(task, Config(VECTORS=32, programs_per_sm=1, num_warps=1, num_stages=1), tensors)
    torch.testing.assert_close(tensors["y"], x.softmax(-1), equal_nan=True)


# With a lag of less than a row, a program must compute the missing partial results itself.
@each(wide_rows.DESIGNS)
@pytest.mark.parametrize(("cols", "keep", "lag"), [(1024, 4, 1), (1104, 2, 7)])
def test_wide_rows(design, cols, keep, lag):
    check(task_of(design, 3, cols), Config(BLOCK_N=256, KEEP=keep, LAG=lag, num_warps=1))


@each(pieces.DESIGNS)
@pytest.mark.parametrize(("cols", "reload"), [(768, True), (600, False)])
def test_pieces(design, cols, reload):
    config = Config(BLOCK_N=256, RELOAD=reload, programs_per_sm=1, num_warps=1, num_stages=1)
    check(task_of(design, 5, cols), config)


@each(split_wave.DESIGNS)
@pytest.mark.parametrize(("layout", "splits", "sms"), [("nt", 1, 5), ("tn", 2, 5), ("nn", 1, 13)])
def test_split_wave(design, layout, splits, sms):
    tile = Config(BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, num_warps=4, num_stages=3)
    check(task_of(design, 136, 104, 200, sms=sms, layout=layout), tile.replace(SPLIT_K=splits))


@each(realigned.DESIGNS)
@pytest.mark.parametrize("edges", [False, True])
@pytest.mark.parametrize(("cols", "block_n", "extra"), [(77, 64, 32), (197, 256, 0)])
def test_realigned(design, cols, block_n, extra, edges):
    tile = Config(BLOCK_M=2, BLOCK_N=block_n, EXTRA_N=extra, EDGES=edges, num_warps=1)
    check(task_of(design, 40, cols), tile.replace(programs_per_sm=8, num_stages=3))


@each(shared_rows.DESIGNS)
def test_shared_rows(design):
    check(task_of(design, 5, 600), Config(BLOCK_N=256, AHEAD=1, programs_per_sm=3, num_warps=1))
