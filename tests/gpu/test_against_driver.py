"""The registers and blocks per SM that tunekit reports, beside the CUDA driver's own."""

import ctypes
import random

import pytest
import torch

from tests.support import local_device, make_task
from tunekit.compat import triton as compat
from tunekit.model.assess import assess

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="asks CUDA")]


@pytest.mark.parametrize(
    ("kernel", "shape", "count"),
    [("gemm", "1024x1024x1024", 30), ("softmax", "64x8192", 15), ("layernorm", "64x32768", 15)],
)
def test_registers_and_blocks_equal_the_drivers(pool, kernel, shape, count):
    torch.zeros(1, device="cuda")
    driver = ctypes.CDLL("libcuda.so.1")
    task = make_task(kernel, shape, "fp16", local_device())
    configs = [c for c in task.space().configs if not assess(task, c).objection]
    for future in [pool.submit(task, config) for config in random.Random(0).sample(configs, count)]:
        build = future.result()
        assert build.status == "ok", build.reason
        ours = assess(task, build.config, build.usage).resources
        main = [launch.main for launch in task.launches(build.config)].index(True)
        loaded, blocks = compat.load_binary(build.calls[main].binary), ctypes.c_int()
        error = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            ctypes.byref(blocks),
            ctypes.c_void_p(loaded.function),
            32 * loaded.metadata.num_warps,
            ctypes.c_size_t(loaded.metadata.shared),
        )
        assert error == 0
        theirs = loaded.n_regs, 4 * loaded.n_spills, blocks.value
        assert (ours.registers, ours.spill_bytes, ours.blocks_per_sm) == theirs, build.config
