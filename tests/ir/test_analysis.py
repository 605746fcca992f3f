"""What is read from a kernel's IR, against figures that are worked out by hand."""

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.ir import kernels
from tests.ir.kernels import ATTEND, H100, attempt, read, tensor
from tunekit.core.footprint import Uncompilable, Unmodeled
from tunekit.ir.analysis import Analysis
from tunekit.model import catalog
from tunekit.model.advice import diagnose

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
BLOCK_POINTERS = pytest.param(
    "block pointers", marks=pytest.mark.skipif(RELEASE >= (3, 9), reason="Triton removed them")
)


def gemm(style="pointers", dtype=torch.float16, **options):
    a, b, c = (tensor(*shape, dtype=dtype) for shape in [(1024, 512), (512, 2048), (1024, 2048)])
    if style == "host descriptors":
        a, b = (TensorDescriptor.from_tensor(*pair) for pair in [(a, [128, 64]), (b, [64, 128])])
    return read(kernels.gemm, (8, 16), a, b, c, 1024, 2048, 512, 128, style, **options)


def scale(n, stride=1, block=1024):
    grid = lambda meta: (triton.cdiv(n, meta["BLOCK"]),)  # noqa: E731
    return read(kernels.scale, grid, tensor(n * stride), tensor(n), n, stride, BLOCK=block)


def test_elementwise_work():
    found = scale(2**20)
    assert (found.programs, found.steps, found.dot) == (1024, 1, None)
    assert (found.step_load_bytes, found.tile_store_bytes) == (2048, 2048)
    assert (found.dram_bytes, found.reading.flops) == (2**22, 2**20)
    assert (found.load_width_bytes, found.reading.warnings, found.reading.assumed) == (16, (), ())


def test_a_mask_narrows_loads_and_leaves_out_bytes():
    found = scale(300)
    assert (found.step_load_bytes, found.dram_bytes, found.load_width_bytes) == (600, 1200, 2)
    assert "is 71% padding" in found.reading.warnings[0]


def test_uncoalesced_loads_are_named():
    [warning] = scale(2**20, stride=64).reading.warnings
    assert warning.startswith("The load of x at kernels.py:")
    assert "uncoalesced: it takes 2 B of every 128 B" in warning


@pytest.mark.parametrize("style", ["pointers", BLOCK_POINTERS, "descriptors", "host descriptors"])
def test_a_product_however_it_reaches_memory(style):
    found = gemm(style, num_stages=4)
    dot, [loop] = found.dot, found.reading.loops
    assert (dot.m, dot.n, dot.k, dot.unit) == (128, 128, 64, "fp16")
    assert dot.tma == ("descriptors" in style)
    assert (found.programs, found.steps, found.step_load_bytes) == (128, 8, 2 * 128 * 64 * 2)
    assert (loop.least_trips, loop.most_trips, loop.loads, loop.stages) == (8, 8, 2, 4)
    assert found.reading.flops == 2 * 1024 * 2048 * 512
    assert found.dram_bytes == 2 * (1024 * 512 + 512 * 2048 + 1024 * 2048)
    assert (found.raster.rows, found.raster.cols, found.load_width_bytes) == (8, 16, 16)
    assert found.reading.least_shared_bytes == 4 * found.step_load_bytes


def test_a_dot_that_misses_the_tensor_cores():
    assert "misses the tensor cores" in diagnose(gemm(dtype=torch.float32), H100).advice[0]
    assert gemm().reading.warnings == ()


def test_what_the_compiler_cannot_widen_is_not_certain_to_be_pipelined():
    found = gemm("clamped", num_stages=4)
    assert (found.load_width_bytes, found.reading.least_shared_bytes) == (2, 4 * 128 * 64 * 2)


def test_nor_is_an_operand_that_may_be_turned_in_registers():
    """On sm_80 a transposed left operand is, and on sm_90 an 8-bit one that is not k-major."""
    arguments = (*(tensor(1024, 1024) for _ in "abc"), 1024, 1024, 1024, 64, "turned")
    found = Analysis(catalog.find("a100-80gb")).of_call(kernels.gemm, (16, 16), arguments, {})
    assert found.reading.least_shared_bytes == 2 * 64 * 64 * 2
    assert gemm("reordered").reading.least_shared_bytes == 3 * 128 * 64 * 2
    assert gemm(dtype=torch.float8_e5m2).reading.least_shared_bytes == 2 * 128 * 64


def test_nor_is_one_that_is_needed_in_two_layouts():
    assert gemm("gram").reading.least_shared_bytes == 0
    assert gemm("two precisions", torch.float32).reading.least_shared_bytes == 0


def test_a_long_chain_of_addresses():
    assert read(kernels.odd, (1,), tensor(4096), 5, "unrolled").tile_store_bytes == 800


def test_an_assumed_spacing_is_no_ground_for_a_warning():
    reading = read(kernels.odd, (1,), tensor(4096), 5, "gather").reading
    assert (reading.warnings, len(reading.assumed)) == ((), 1)


def test_alignment_is_followed_round_a_loop():
    found = read(kernels.shifting, (1,), tensor(2**20), tensor(1024), 100, 1024)
    assert found.tile_accesses == 200 * 1024 + 1024 // 8


@pytest.mark.parametrize("length", [2048, 2048 + 128 * 3])
def test_causal_attention_has_two_loops_of_two_dots_through_a_helper(length):
    blocks, heads = length // 128, 32
    tensors = [tensor(heads, length, 64) for _ in "qkvo"]
    found = read(ATTEND, (blocks, heads), *tensors, length, 64, 128, 64)
    before, diagonal = found.reading.loops
    assert (before.least_trips, before.most_trips) == (0, 2 * (blocks - 1))
    assert (diagonal.least_trips, diagonal.most_trips) == (2, 2)
    assert {(each.loads, each.dots, each.reductions) for each in (before, diagonal)} == {(2, 2, 2)}
    steps = sum(2 * (block + 1) for block in range(blocks))
    assert found.reading.flops == heads * steps * 2 * (2 * 128 * 64 * 64)
    assert (found.steps, found.longest) == (blocks + 1, pytest.approx(2 * blocks / (blocks + 1)))
    assert (found.dram_bytes, found.reading.assumed) == (4 * heads * length * 64 * 2, ())
    assert all(dot.chained for dot in (found.dot, *found.other_dots))


def test_a_persistent_loop_shares_out_tiles():
    found = read(kernels.persistent_gemm, (132,), *(tensor(2048, 2048) for _ in "abc"), 2048, 64)
    assert (found.programs, found.tiles, found.steps) == (132, 1024, 32)
    assert (found.step_load_bytes, found.reading.flops) == (2 * 64 * 64 * 2, 2 * 2048**3)


@pytest.mark.parametrize("rows", [1000, 1024])
@pytest.mark.parametrize("as_while", [False, True])
def test_a_long_loop_with_a_ragged_end(rows, as_while):
    """With 1024 rows, its step is the grid's size, as that of a persistent loop is."""
    n = 1024 * 5000 + 16
    found = read(kernels.square_sum, (rows,), tensor(rows, n), tensor(rows), n, 1024, as_while)
    assert (found.tiles, found.steps, found.dram_bytes) == (rows, 5001, 2 * rows * (n + 1))
    assert found.reading.flops == rows * 1024 * (2 * 5001 + 1)
    assert (found.tile_reductions, found.tile_barriers, found.reading.assumed) == (1, 1, ())


def test_a_bound_from_memory_is_assumed_and_said():
    starts = tensor(101, dtype=torch.int32)
    found = read(kernels.segment_sum, (100,), tensor(5000, 128), starts, tensor(100, 128), 128)
    assert (found.steps, found.reading.flops) == (50, 0)
    assert "depends on data. Its trip count is taken as 50." in found.reading.assumed[0]


def test_an_atomic_behind_a_branch_on_data():
    x, y = (tensor(4096, 256, dtype=torch.float32) for _ in "xy")
    found = read(kernels.scatter_add, (4096,), x, tensor(4096, dtype=torch.int32), y, 256)
    # The atomic reads what it writes.
    assert (found.tile_store_bytes, found.dram_bytes) == (2 * 1024, 4096 * (3 * 1024 + 4))
    branch, addresses = found.reading.assumed
    assert branch.startswith("The branch at kernels.py:")
    assert addresses.startswith("Addresses in y depend on data")


def test_a_tuples_tensors_are_told_apart():
    found = read(kernels.add_pair, (64,), (tensor(2**16), tensor(2**16)), tensor(2**16), 2**16)
    assert (found.dram_bytes, found.reading.flops, found.reading.assumed) == (6 * 2**16, 2**16, ())


def test_a_grid_with_programs_to_spare_gives_no_total():
    found = read(kernels.add_pair, (999,), (tensor(2**16), tensor(2**16)), tensor(2**16), 2**16)
    assert (found.dram_bytes, found.reading.flops) == (6 * 2**16, 0)
    assert found.reading.assumed[0].startswith("Some programs do nothing")


def test_two_4_bit_values_share_a_byte():
    found = read(kernels.fp4_product, (1,), tensor(128, 64, dtype=torch.uint8), tensor(128, 128))
    assert found.reading.flops == 2 * 128**3
    # Both operands are the one loaded tile, and neither is a scale.
    assert found.step_buffer_bytes == 128 * 64


def test_a_branch_that_is_taken_every_fourth_step():
    short, long = (read(kernels.odd, (1,), tensor(4096), n, "periodic") for n in (32, 4096))
    assert (short.tile_store_bytes, short.reading.assumed) == (2 * 8, ())
    assert (short.reading.flops, long.reading.flops) == (8, 0)
    assert long.tile_store_bytes == pytest.approx(2 * 1024, rel=0.3)
    assert long.reading.assumed[0].endswith("A sample stands for them all.")


@pytest.mark.parametrize(("kind", "stores"), [("hash", 100), ("returns", 40)])
def test_what_grows_exponentially_if_it_is_followed_naively(kind, stores):
    assert read(kernels.odd, (1,), tensor(64), 5, kind).tile_store_bytes == 2 * stores


def test_advice_on_stages_names_what_pipelines_a_loop_with_no_dot():
    found = read(kernels.square_sum, (132,), tensor(132, 2**20), tensor(132), 2**20, 1024, False)
    assert any("tl.range(..., num_stages=3)" in line for line in diagnose(found, H100).advice)


def test_one_wave_of_tiny_programs_is_told_to_grow():
    assert diagnose(scale(2**18, block=128), H100).advice[-1].startswith("Starting 2048 programs")


def test_heuristics_are_applied():
    kernel = triton.heuristics({"BLOCK": lambda given: given["n"] // 1024})(kernels.scale)
    found = read(kernel, (1024,), tensor(2**20), tensor(2**20), 2**20, 1)
    assert found == scale(2**20)


@pytest.mark.parametrize(
    ("kind", "grid", "options", "words"),
    [
        ("noinline", (1,), {}, "calls a function that Triton does not inline"),
        ("endless", (1,), {}, "while loop that does not end"),
        ("pointer table", (1,), {}, "loop at kernels.py:.* no argument sizes it"),
        ("refused", (1,), {}, "front end fails on it: .*no such config"),
        ("plain", (0,), {}, "grid is empty"),
        ("plain", lambda meta: meta["gone"], {}, "KeyError: 'gone'"),
        ("plain", (1,), {"num_ctas": 2}, "num_ctas"),
        ("plain", (1,), {"ir_override": "other.ptx"}, "overrides the kernel's IR"),
    ],
)
def test_what_cannot_be_modeled_says_why(kind, grid, options, words):
    found = attempt(kernels.odd, grid, tensor(64, dtype=torch.int64), 5, kind, **options)
    assert type(found) is (Uncompilable if kind == "refused" else Unmodeled)
    with pytest.raises(Unmodeled, match=words):
        raise found


def test_a_kernel_that_does_nothing_costs_a_launch():
    assert diagnose(read(kernels.odd, (1,), tensor(64), 5, "plain"), H100).bound == "launch"
