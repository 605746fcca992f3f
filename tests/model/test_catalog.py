import pytest
from msgspec.structs import replace

from tests.support import make_task
from tunekit import TunekitError, registry
from tunekit.model import catalog
from tunekit.model.assess import ranking

H100 = catalog.Properties(
    product="NVIDIA H100 80GB HBM3",
    arch="sm_90",
    lanes=32,
    sms=132,
    threads_per_sm=2048,
    shared_per_sm_bytes=233472,
    shared_per_block_bytes=232448,
    memory_bytes=79 << 30,
    l2_bytes=50 << 20,
    clock_mhz=1980,
    memory_clock_mhz=2619,
    memory_bus_bits=5120,
)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "h100-sxm"),
        ({"product": "NVIDIA H200"}, "h200"),
        ({"product": "NVIDIA H200 NVL"}, "nvidia-h200-nvl"),
        ({"product": "NVIDIA GH200 480GB"}, "nvidia-gh200-480gb"),
        (
            {"product": "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "sms": 16},
            "nvidia-h100-80gb-hbm3-mig-1g-10gb",
        ),
        ({"product": "NVIDIA A10", "arch": "sm_86", "sms": 72}, "a10"),
    ],
)
def test_local_cards_are_recognized(changes, name):
    assert catalog.describe(replace(H100, **changes)).name == name


def test_an_unknown_card_is_described_from_its_properties():
    device = catalog.describe(replace(H100, product="Some GPU", arch="sm_103", sms=74))
    assert not device.cataloged
    assert (device.arch.name, device.arch.matrix_instruction) == ("sm_103", "tcgen05")
    assert device.dram_gbps == pytest.approx(3352, abs=1)
    assert device.tflops["fp16"] == pytest.approx(2250 / 2)


def test_an_unknown_family_is_refused():
    with pytest.raises(TunekitError, match="gfx1100"):
        catalog.describe(replace(H100, arch="gfx1100"))


@pytest.mark.parametrize("device", catalog.devices())
@pytest.mark.parametrize("kernel", registry.names())
def test_every_kernel_has_a_pick_on_every_device(kernel, device):
    axes = len(registry.find(kernel).axes)
    for shape, dtype in [(None, None), ((1,) * axes, "fp32"), ((7, 70001, 33)[:axes], "fp16")]:
        task = make_task(kernel, shape, dtype, device)
        best = ranking(task, task.space())[0]
        work = task.kernel.work(task.problem)
        assert best.objection is None
        assert best.predicted_us > work.dram_bytes / task.device.dram_gbps / 1e3
        assert best.predicted_us > work.flops / task.device.peak_tflops(work.unit) / 1e6
