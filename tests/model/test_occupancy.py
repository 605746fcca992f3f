import csv
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunekit
from tests.support import DATA
from tunekit.core.arithmetic import cdiv
from tunekit.model import catalog
from tunekit.model.occupancy import limit, register_budget


def test_all_answers_of_nvidias_calculator():
    cards = {device.arch.name: name for name, device in catalog.devices().items()}
    with (DATA / "nvidia_occupancy.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3000
    for row in rows:
        warps = cdiv(int(row["threads"]), 32)
        fit = tunekit.occupancy(cards[f"sm_{row['cc']}"], warps, int(row["regs"]), int(row["smem"]))
        expected = int(row["blocks_per_sm"]), row["limiters"]
        assert (fit.blocks_per_sm, "+".join(fit.limiters)) == expected, row


@pytest.mark.parametrize(
    ("registers", "waves"),
    [
        (64, 8),
        (65, 7),
        (72, 7),
        (80, 6),
        (96, 5),
        (128, 4),
        (168, 3),
        (169, 2),
        (256, 2),
        (257, 1),
        (512, 1),
    ],
)
def test_amd_waves_per_simd(registers, waves):
    assert tunekit.occupancy("mi300x", 4, registers, 0).blocks_per_sm == waves


@pytest.mark.parametrize(
    ("warps", "registers", "shared", "expected"),
    [
        (1, 8, 0, (32, ("warps", "blocks"))),
        (2, 8, 0, (16, ("warps", "blocks"))),
        (4, 8, 16385, (3, ("shared",))),
        (4, 8, 65536, (1, ("shared",))),
        (4, 8, 65537, (0, ("shared",))),
        (16, 129, 0, (0, ("registers",))),
    ],
)
def test_amd_limiters(warps, registers, shared, expected):
    fit = tunekit.occupancy("mi250x", warps, registers, shared)
    assert (fit.blocks_per_sm, fit.limiters) == expected


def test_many_scalar_registers_cost_a_wave():
    assert limit(catalog.find("mi300x").arch, 4, 8, 0, scalars=101)[0] == 7


def test_the_next_step_in_words():
    assert (
        tunekit.occupancy("h100-sxm", 4, 136, 0).next_step == "8 fewer registers give a 4th block"
    )


@settings(max_examples=400)
@given(
    st.sampled_from(list(catalog.devices())),
    st.integers(1, 16),
    st.integers(1, 255),
    st.integers(0, 240_000),
)
def test_the_next_step_is_enough_and_the_least(device, warps, registers, shared):
    fit = tunekit.occupancy(device, warps, registers, shared)
    if fit.next_step.startswith("no more"):
        assert tunekit.occupancy(device, warps, 1, 0).blocks_per_sm == fit.blocks_per_sm
        return
    cut_registers, cut_shared = (
        int(match[1]) if (match := re.search(rf"(\d+) fewer {what}", fit.next_step)) else 0
        for what in ("register", "byte")
    )

    def gains(fewer_registers, fewer_bytes):
        smaller = tunekit.occupancy(
            device, warps, registers - fewer_registers, shared - fewer_bytes
        )
        return smaller.blocks_per_sm > fit.blocks_per_sm

    assert gains(cut_registers, cut_shared)
    assert not (cut_registers and gains(cut_registers - 1, cut_shared))
    assert not (cut_shared and gains(cut_registers, cut_shared - 1))


def test_register_budgets():
    hopper, cdna = catalog.find("h100-sxm").arch, catalog.find("mi300x").arch
    assert [register_budget(hopper, warps) for warps in (1, 8, 16, 32)] == [255, 255, 128, 64]
    assert [register_budget(cdna, 4, waves_per_eu=n) for n in (0, 2, 3, 4)] == [512, 256, 168, 128]
    assert register_budget(cdna, 16, waves_per_eu=2) == 128


@pytest.mark.parametrize(
    "bad", [(0, 32, 0), (33, 32, 0), (4, 0, 0), (4, 256, 0), (4, 32, -1), (4.5, 32, 0)]
)
def test_impossible_inputs(bad):
    with pytest.raises(tunekit.InputError, match="whole number from"):
        tunekit.occupancy("h100-sxm", *bad)
