"""What the model charges for beyond a kernel's bytes and flops."""

import pytest
import torch
from msgspec.structs import replace

from tests.ir import kernels
from tests.ir.kernels import ANALYSIS, H100, read, tensor
from tunekit.core.config import Config
from tunekit.core.launch import Launch, Operand
from tunekit.model.advice import diagnose
from tunekit.model.assess import judge
from tunekit.model.latency import timer_us


def time_us(footprint):
    return judge(footprint, H100, Config()).predicted_us


def scale(n, **options):
    return read(kernels.scale, (1024,), tensor(n), tensor(n), n, 1, 1024, **options)


def product(kind, **options):
    return read(kernels.adjusted_product, (1,), tensor(512, 64), tensor(512, 64), kind, **options)


def add(*names):
    x, y, out = (Operand.dense(name, (2**16,), "float16") for name in names)
    return ANALYSIS.of_launches([Launch.of(kernels.add, 64, Config(), x=x, y=y, out=out)])


def test_a_decorated_kernels_time_has_the_timers_part():
    found = scale(2**20)
    flushed, graphed = diagnose(found, H100), diagnose(replace(found, flushed=False), H100)
    assert flushed.parts_us == graphed.parts_us | {"timer": timer_us(found, H100)}
    assert sum(flushed.parts_us.values()) == pytest.approx(flushed.predicted_us, abs=1e-3)
    assert flushed.limits_us == graphed.limits_us
    assert "timer" not in diagnose(add("x", "y", "out"), H100).parts_us


def test_the_timers_part_grows_with_reads_until_l2_is_clean():
    reader = replace(scale(2**20), tile_store_bytes=0)
    none, some, huge = (timer_us(replace(reader, dram_bytes=n), H100) for n in (0, 2**24, 2**40))
    assert 0 < none == timer_us(scale(2**20), H100) < some < huge
    assert huge < none + H100.l2_bytes / H100.dram_gbps / 1e3


@pytest.mark.parametrize(("kind", "restaged_bytes"), [("decayed", 0), ("computed", 8 * 8192)])
def test_a_dot_is_awaited_if_its_step_uses_it_or_computes_its_right_operand(kind, restaged_bytes):
    plain, found = product("plain"), product(kind)
    assert (plain.dot.awaited, plain.tile_shuffled_bytes) == (False, 0)
    assert (found.dot.awaited, found.tile_shuffled_bytes) == (True, restaged_bytes)
    assert time_us(found) > time_us(replace(found, dot=plain.dot))


def test_a_vector_too_small_for_the_pipeline_is_loaded_late():
    """Its 128 bytes are 4 for each thread of one warp."""
    late = product("late")
    assert (late.step_lookups, product("late", num_warps=1).step_lookups) == (1, 0)
    assert time_us(late) > time_us(replace(late, step_lookups=0))


def test_an_operand_that_is_passed_twice_is_read_once():
    assert add("x", "y", "out").dram_bytes == 3 * 2**17
    assert add("x", "x", "out").dram_bytes == add("x", "x", "x").dram_bytes == 2 * 2**17


def test_a_mask_that_splits_a_threads_neighbours_moves_their_sectors_again():
    assert scale(2**20).step_wasted_bytes == 0
    # A thread has 8 neighbours, or 1 among 32 warps. A store counts twice.
    assert scale(2**20 - 1).step_wasted_bytes == pytest.approx(7 * 3 * 2048, rel=0.01)
    assert scale(2**20 - 1, num_warps=32).step_wasted_bytes == 0


def test_a_row_held_across_a_reduction_spills_and_is_not_pruned():
    rows = tensor(8, 2**14, dtype=torch.float32)
    found = read(kernels.normalize, (8,), rows, 2**14, num_warps=1)
    verdict = judge(found, H100, Config())
    assert (found.live_bytes, scale(2**20).live_bytes, verdict.objection) == (2**16, 0, None)
    assert verdict.usage.spill_bytes >= 2**16 / 32
