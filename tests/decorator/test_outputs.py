"""Each output is compared by its own dtype and layout, and nothing may be written beside it."""

from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tunekit
from tests.decorator.kernels import add, blocks, flawed, run_add, sizes, tuned, vectors
from tests.support import DEVICE, local_device
from tunekit.store import winners

pytestmark = pytest.mark.filterwarnings("error:tunekit")
BLOCKS = (32, 64, 128, 256)


@triton.jit
def successor(x, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offs, tl.load(x + offs, offs < n) + 1 + (offs == 7) * (BLOCK == 256), offs < n)


@pytest.mark.parametrize("reference", [None, lambda x: x + 1])
def test_large_integers_compare_exactly(reference):
    x = torch.arange(300, device=DEVICE) + 2**60
    kernel = tuned(successor, sizes(*BLOCKS), reference=reference)
    found = rf"1 of 300 differ, most at \[7\]: got {2**60 + 9}, expected {2**60 + 8}"
    with pytest.warns(UserWarning, match=f"BLOCK=256.*{found}"):
        kernel[blocks(300)](x, torch.zeros_like(x), 300)


@triton.jit
def quantize(x, values, scales, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    loaded = tl.load(x + offs, offs < n).to(tl.float32)
    tl.store(values + offs, tl.where(loaded < 0, -2.0, 2.0).to(tl.float8e5), offs < n)
    tl.store(scales + offs, tl.abs(loaded) * (0.505 if BLOCK == 256 else 0.5), offs < n)


def quantized(x):
    return {"values": 2 * x.sign(), "scales": x.abs().float() / 2}


@pytest.mark.parametrize("reference", [None, quantized])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_fp32_scale_beside_an_fp8_output_has_its_own_tolerance(dtype, order, reference):
    x, scales, _ = vectors()
    kernel = tuned(quantize, sizes(*BLOCKS[::order]), reference=reference)
    with pytest.warns(UserWarning, match="BLOCK=256.*wrong: scales"):
        kernel[blocks(300)](x.to(dtype), x.to(torch.float8_e5m2), scales, 300)
    assert kernel.best_config.kwargs["BLOCK"] == 128


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offs, offs < n).to(tl.float32)
    tl.store(out + offs, values * (FACTOR if BLOCK == 256 else 1), offs < n)


@pytest.mark.parametrize("reference", [None, lambda x: x])
@pytest.mark.parametrize("factor", [1.025, 1.03])
def test_a_bf16_output_that_is_a_few_percent_off(factor, reference):
    kernel = tuned(scale, sizes(*BLOCKS), reference=reference)
    with pytest.warns(UserWarning, match="rejects BLOCK=256"):
        kernel[blocks(3000)](*vectors(3000, torch.bfloat16)[:2], 3000, FACTOR=factor)


@pytest.mark.parametrize(
    ("tolerance", "block"),
    [({"rtol": 0.02}, 256), ({"atol": {"out": 0.1}}, 256), ({"rtol": 1e-3, "atol": 0}, 128)],
)
def test_the_users_own_tolerance(tolerance, block):
    kernel = tuned(add, flawed("off"), **tolerance)
    with (
        pytest.warns(UserWarning, match="10 times the tolerance") if block < 256 else nullcontext()
    ):
        kernel[blocks(300)](*vectors(), 300)
    assert kernel.best_config.kwargs["BLOCK"] == block


def test_all_configs_agree_against_the_reference():
    with pytest.raises(tunekit.NoWinnerError, match="All configs agree against the reference"):
        run_add(tuned(add, flawed(), reference=lambda x, y: x - y))
    with pytest.raises(tunekit.NoWinnerError) as caught:
        run_add(tuned(add, flawed("off"), reference=lambda x, y: x - y))
    assert "agree" not in str(caught.value)


@triton.jit
def copy_rows(x, out, stride, cols, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    for start in range(0, 48, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        values = tl.load(x + tl.program_id(0) * cols + offs, offs < cols, 0.0)
        tl.store(out + tl.program_id(0) * stride + offs, values, offs < cols if MASKED else None)


@pytest.mark.parametrize("reference", [None, lambda x: x])
@pytest.mark.parametrize("neighbours", [0.0, 5.0])
@pytest.mark.parametrize(("rows", "stride"), [(4, 144), (1, 48)])
def test_a_write_outside_the_view(rows, stride, neighbours, reference):
    x = vectors(rows * 48)[0].view(rows, 48)
    qkv = torch.full((rows, stride), neighbours, device=DEVICE)
    kernel = tuned(copy_rows, sizes(64, 16, 32), key=[], reference=reference)
    with pytest.warns(
        UserWarning, match="rejects BLOCK=.*out: the config writes outside"
    ) as caught:
        kernel[(rows,)](x, qkv[:, :48], stride, 48, MASKED=False)
    assert (kernel.best_config.kwargs["BLOCK"], len(caught)) == (16, 2)
    assert torch.equal(qkv[:, :48], x)
    assert bool((qkv[:, 48:] == neighbours).all())


@triton.jit
def copy_beside(x, k, out, BLOCK: tl.constexpr):
    copy_rows(x, out, 96, 48, BLOCK, False)


@pytest.mark.parametrize("blocks_", [(16, 64), (64, 32, 16)])
def test_a_write_into_a_neighbouring_view_that_the_reference_reads(blocks_):
    x, qk = vectors(4 * 48)[0].view(4, 48), vectors(4 * 96)[0].view(4, 96)
    kernel = tuned(copy_beside, sizes(*blocks_), key=[], reference=lambda x, k: x)
    with pytest.warns(UserWarning, match="k: it is an input of the reference"):
        kernel[(4,)](x, qk[:, 48:], qk[:, :48])
    assert kernel.best_config.kwargs["BLOCK"] == 16


@triton.jit
def masked(x, out, n, FILL: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(x + offs, offs < n) * (1.1 if BLOCK == 256 else 1)
    tl.store(out + offs, scores + tl.where(offs % 8 == 0, 0, FILL), offs < n)


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float32, -1e9), (torch.float16, -1e4)])
def test_a_finite_mask_value_hides_no_fault(dtype, fill):
    with pytest.warns(UserWarning, match="rejects BLOCK=256"):
        tuned(masked, sizes(*BLOCKS))[blocks(300)](*vectors(300, dtype)[:2], 300, FILL=fill)


@pytest.mark.parametrize("flaw", ["idle", "short"])
def test_of_two_configs_the_one_that_does_less_loses(flaw):
    kernel = tuned(add, [triton.Config({"BLOCK": 512, "FLAW": each}) for each in (flaw, "none")])
    with pytest.warns(UserWarning, match="tunekit"):
        assert run_add(kernel)["FLAW"] == "none"


def test_a_view_that_is_only_a_base_address():
    x, out = (tensor.view(4, 48) for tensor in vectors(4 * 48)[:2])
    kernel = tuned(copy_rows, sizes(16, 32), key=[])
    with pytest.warns(UserWarning, match="every config writes outside out"):
        kernel[(4,)](x, out[0], 48, 48, MASKED=True)
    assert torch.equal(out, x)
    assert kernel.study.unchecked == ("out: every config writes outside it",)


@triton.jit
def partial_sums(x, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + offs, offs < n, 0.0)))


def test_an_output_whose_layout_depends_on_the_config():
    space = {"BLOCK": [1024, 2048, 4096], "num_warps": [2, 4, 8], "num_stages": [1, 2]}
    kernel = tuned(partial_sums, space=space)
    with pytest.warns(UserWarning, match="leaves out unchecked, since its layout depends"):
        kernel[blocks(2048)](vectors(2048)[0], torch.zeros(2, device=DEVICE), 2048)
    assert [trial.status for trial in kernel.study.trials] == ["ok"] * 18
    told = ("out: its layout depends on the config",)
    assert kernel.study.unchecked == winners.everything()[0].unchecked == told


def test_partial_sums_of_which_some_are_zero():
    x = vectors(2048)[0].index_fill_(0, torch.arange(1024, 2048, device=DEVICE), 0)
    kernel = tuned(partial_sums, sizes(256, 2048, 4096))
    with pytest.warns(UserWarning, match="its layout depends"):
        kernel[blocks(2048)](x, torch.zeros(8, device=DEVICE), 2048)


@triton.jit
def first_of_each_block(x, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, 32)
    tl.store(out + offs, tl.load(x + offs))


def test_a_config_that_skips_a_part_of_each_block_has_no_other_layout():
    configs = [*sizes(32, num_warps=1), *sizes(32, num_warps=2), *sizes(32, 64)]
    with pytest.warns(UserWarning, match="rejects BLOCK=64"):
        tuned(first_of_each_block, configs)[blocks(256)](*vectors(256)[:2], 256)


@triton.jit
def copy_blocks(source, target, n, BLOCK: tl.constexpr):
    offs = [tl.program_id(0) * BLOCK, 0]
    target.store(offs, source.load(offs) * (3 if BLOCK == 64 else 2))


@pytest.mark.skipif(not local_device().arch.tma, reason="needs TMA")
@pytest.mark.parametrize("swapping", [(16,), (8, 16, 32, 64)])
@pytest.mark.parametrize("name", ["source", "target"])
def test_a_hook_swaps_a_descriptors_base(name, swapping):
    x, out, _ = (tensor.view(128, 16) for tensor in vectors(2048))
    other = x.clone()

    def hook(arguments):
        for each in ("source", "target"):
            arguments[each].block_shape = [arguments["BLOCK"], 16]
        if arguments["BLOCK"] in swapping:
            arguments[name].base = other

    kernel = tuned(copy_blocks, sizes(8, 16, 32, 64, pre_hook=hook), do_bench=None)
    with pytest.warns(UserWarning, match="rejects BLOCK=64"):
        kernel[blocks(128)](*(TensorDescriptor.from_tensor(t, [1, 16]) for t in (x, out)), 128)
    assert sorted(trial.status for trial in kernel.study.trials) == ["ok"] * 3 + ["wrong"]
    swapped = name == "target" and kernel.best_config.kwargs["BLOCK"] in swapping
    assert torch.equal(other if swapped else out, 2 * x)


@triton.jit
def low_nibbles(packed, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pairs = tl.load(packed.to(tl.pointer_type(tl.uint8)) + offs, offs < n)
    tl.store(out + offs, (pairs & (7 if BLOCK == 256 else 15)).to(tl.float32), offs < n)


@pytest.mark.parametrize(
    "reference", [None, lambda packed: (packed.view(torch.uint8) & 15).float()]
)
def test_packed_fp4(reference, monkeypatch):
    names = triton._utils.type_canonicalisation_dict
    monkeypatch.setitem(names, "float4_e2m1fn_x2", names.get("float4_e2m1fn_x2", "u8"))
    pairs = torch.arange(200, dtype=torch.uint8, device=DEVICE)
    kernel, out = tuned(low_nibbles, sizes(*BLOCKS), reference=reference), vectors(200)[0]
    with pytest.warns(UserWarning, match="rejects BLOCK=256"):
        kernel[blocks(200)](pairs.view(torch.float4_e2m1fn_x2), out, 200)
    assert torch.equal(out, (pairs & 15).float())


@triton.jit
def through_scratch(x, out, n, BLOCK: tl.constexpr):
    """Small blocks leave a value in `x`, as a kernel does that reuses an input it has read."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offs, offs < n)
    tl.store(out + offs, 2 * values, offs < n)
    if BLOCK < 64:
        tl.store(x + offs, 3 * values, offs < n)


def scratch_statuses(order, scale=1, **options):
    x, out = scale * torch.randn(300, device=DEVICE), torch.zeros(300, device=DEVICE)
    kernel = tuned(through_scratch, sizes(*order), **options)
    kernel[blocks(300)](x, out, 300)
    return {t.config["BLOCK"]: t.status for t in kernel.study.trials if t.status != "ok"}


@pytest.mark.parametrize("order", [(16, 64, 32, 128, 256), (256, 128, 64, 32, 16)])
@pytest.mark.parametrize("scale", [1, 1e-9])
@pytest.mark.parametrize("options", [{}, {"restore_value": ["x"], "check": ["x", "out"]}])
def test_an_input_that_a_few_configs_overwrite(options, scale, order):
    with pytest.warns(UserWarning, match="rejects"):
        assert scratch_statuses(order, scale, **options) == {16: "wrong", 32: "wrong"}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("order", "minority"), [((16, 64, 128), 16), ((16, 32, 64), 64)])
def test_scratch_memory_that_only_some_configs_use(order, minority):
    assert scratch_statuses(order, restore_value=["x"]) == {minority: "pruned"}
    assert scratch_statuses(order, restore_value=["x"], check=["out"]) == {}
