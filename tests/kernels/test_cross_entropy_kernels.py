import pytest

from tests.kernels.test_results import check
from tests.support import DTYPES, local_device, make_task

KERNELS = [
    ("cross_entropy", {}),
    ("cross_entropy_backward", {}),
    ("cross_entropy_backward", {"padded": True}),
    ("linear_cross_entropy", {}),
    ("linear_cross_entropy_backward", {}),
]


@pytest.mark.triton_internals
@pytest.mark.parametrize(("kernel", "options"), KERNELS)
@pytest.mark.parametrize(
    ("shape", "block_n"), [((2, 1), 16), ((8, 11), 16), ((8, 301), 128), ((2, 256), 128)]
)
def test_rows_at_every_misalignment(kernel, options, shape, block_n):
    for dtype in DTYPES if shape[1] == 301 else ["fp16"]:
        task = make_task(kernel, shape, dtype, local_device(), **options)
        check(task, task.default().replace(BLOCK_N=block_n, num_stages=2))


@pytest.mark.triton_internals
@pytest.mark.parametrize("keep", [1, 2, 9])
@pytest.mark.parametrize("cols", [100, 144, 301, 384])
def test_blocks_kept_in_registers(cols, keep):
    for dtype in DTYPES if cols == 301 else ["fp16"]:
        task = make_task("linear_cross_entropy", (3, cols), dtype, local_device())
        check(task, task.default().replace(BLOCK_N=128, KEEP=keep))


@pytest.mark.triton_internals
def test_kept_blocks_stay_in_16_bits(pool):
    task = make_task("linear_cross_entropy", (2048, 128256), "bf16")
    config = task.default().replace(BLOCK_N=16384, num_warps=16, KEEP=4)
    assert pool.submit(task, config).result().usage.spill_bytes == 0


@pytest.mark.parametrize("kernel", ["cross_entropy", "linear_cross_entropy"])
def test_odd_rows_take_wide_loads(pool, kernel):
    task = make_task(kernel, (4096, 50257))
    usage = pool.submit(task, task.default()).result().usage
    assert (usage.load_width_bytes, usage.spill_bytes) == (16, 0)
