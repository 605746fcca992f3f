"""What the latency model knows beyond the datasheet: a card's rates, and its chip's habits."""

import functools
import tomllib
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from tunekit.core.device import Calibration, Device
from tunekit.model import catalog

FILE = Path(__file__).with_name("constants.toml")
# The card that the constants were fitted on, and that lends its shares to uncalibrated ones.
REFERENCE = "h100-sxm"


class Constants(Struct, frozen=True, kw_only=True):
    """An architecture's constants. Bytes and cycles are those of one SM."""

    # How well limits overlap, as the power of a p-norm; 1 is not at all. Separate units, and the
    # instructions that one scheduler issues.
    overlap: float
    issue_overlap: float
    # The phases on an SM at which loading and computing are half mixed.
    mixing_phases: float
    # The share of the first loads and the last stores that nothing overlaps.
    fill_share: float

    # The share of a cache that keeps data for a second reading.
    cache_share: float
    # The share of spilled bytes that reach DRAM.
    spill_leak: float
    # L2 answers this many SMs at once.
    l2_merging: float
    l2_latency_cycles: float
    # The bytes of one thread that cost a further round trip.
    batch_bytes: float

    # An SM's rates: of what passes through L1, of shared memory, and of a dot's spills.
    load_bytes_per_cycle: float
    shared_bytes_per_cycle: float
    dot_spill_bytes_per_cycle: float

    # The matrix units' rate over the datasheet's, which is for a lower clock.
    matrix_boost: float
    # The share of an asynchronous dot that ends before its loop can turn.
    dot_exposure: float
    # The extra reads of a dot on the vector units, whose operands are not swizzled.
    bank_conflicts: float

    # Fixed costs: of a loop's turn, of starting a program, of a round of reducing, and of each
    # warp at a barrier.
    turn_cycles: float
    dispatch_cycles: float
    reduction_cycles: float
    warp_sync_cycles: float
    # Under a dependent launch, an SM starts programs no more often than this.
    dependent_dispatch_cycles: float

    # The instructions that a load or store stands for, and 16 bytes through a row's pipeline.
    access_instructions: float
    staging_instructions: float
    # What each instruction adds to its warp's path.
    instruction_cycles: float


class Card(NamedTuple):
    """A device in the model's units. Rates are the whole chip's, in each cycle of its clock."""

    dram_bytes: float
    l2_bytes: float
    # Under 1 where its power limit holds the matrix units back more than the reference card's.
    matrix_speed: float
    latency_cycles: float
    launch_cycles: float
    cache_bytes: float
    # Warp instructions that one SM can issue in a cycle.
    issue_rate: float


@functools.cache
def constants(arch: str) -> Constants:
    """The fitted ones, with whatever is known to differ on `arch`."""
    tables = tomllib.loads(FILE.read_text("utf-8"))
    fitted = catalog.find(REFERENCE).arch.name
    own = {} if arch in (fitted, "interpreter") else tables["others"]
    return Constants(**tables[fitted] | own)


@functools.cache
def card(device: Device) -> Card:
    measured, clock = device.calibration or _assumed(device), device.clock_mhz
    return Card(
        dram_bytes=measured.dram_gbps * 1e3 / clock,
        l2_bytes=measured.l2_gbps * 1e3 / clock,
        matrix_speed=min(measured.matrix_tflops / _assumed(device).matrix_tflops, 1),
        latency_cycles=measured.latency_us * clock,
        launch_cycles=measured.launch_us * clock,
        cache_bytes=device.l2_bytes,
        issue_rate=device.tflops["fp32"] * 5e5 / clock / device.sms / device.arch.lanes,
    )


def caveat(name: str, arch: str | None, calibrated: bool | None) -> str | None:
    """Why a device's predictions may be further off than those that were checked."""
    notes = []
    if not calibrated:
        notes.append(f"{name} is not calibrated: run `tunekit calibrate` on one.")
    if arch != catalog.find(REFERENCE).arch.name:
        notes.append(f"The constants for {arch} are borrowed from the H100.")
    return " ".join(notes) or None


def _assumed(device: Device) -> Calibration:
    """The same shares of its datasheet as the reference card sustains."""
    known = catalog.find(REFERENCE)
    like = known.calibration
    assert like is not None
    return Calibration(
        dram_gbps=like.dram_gbps * device.dram_gbps / known.dram_gbps,
        l2_gbps=like.l2_gbps * device.sms * device.clock_mhz / (known.sms * known.clock_mhz),
        matrix_tflops=like.matrix_tflops * device.peak_tflops("fp16") / known.peak_tflops("fp16"),
        latency_us=like.latency_us,
        launch_us=like.launch_us,
    )
