"""What one config of a kernel asks of the hardware: all that the model is told."""

from msgspec import Struct

from tunekit.core.errors import InputError
from tunekit.core.problem import Unit


class Unmodeled(InputError):
    """No footprint could be read from a kernel's IR. The message says why."""


class Uncompilable(Unmodeled):
    """Triton's front end refuses the config, so a launch would fail too."""


class Dot(Struct, frozen=True, kw_only=True):
    """A `tl.dot` of one loop step: (m x k) times (k x n)."""

    m: int
    n: int
    k: int
    unit: Unit
    item_bytes: int
    # Operands arrive through tensor descriptors, not through pointers.
    tma: bool = False
    # It may be made of several dots side by side, each of which reads the left operand.
    pieces: int = 1
    # The last step overhangs, so that every load is masked along k.
    ragged: bool = False
    # How often it runs, on average over the steps.
    per_step: float = 1.0
    # Its left operand is computed, and so is already in registers.
    computed: bool = False
    # It feeds another dot or is fed by one, so that the warps share out only its rows.
    chained: bool = False
    # Its step waits for it to end, even where the instruction is asynchronous.
    awaited: bool = False

    @property
    def rate(self) -> int:
        """Over the peak of its unit: 8-bit operands run twice as fast as 16-bit ones."""
        return 2 if self.item_bytes == 1 and self.unit == "fp16" else 1


class Raster(Struct, frozen=True, kw_only=True):
    """Tiles in a grid whose rows share one input panel and whose columns share another."""

    rows: int
    cols: int
    # Tiles are visited column by column within groups of this many rows.
    group_rows: int
    row_panel_bytes: int
    col_panel_bytes: int


class Loop(Struct, frozen=True, kw_only=True):
    """A loop of a kernel's IR, with what its body holds outside any inner loop."""

    # FILE:LINE.
    place: str
    # The steps each time that it is entered, in the sampled programs with the fewest and the most.
    least_trips: float
    most_trips: float
    loads: int
    stores: int
    dots: int
    reductions: int
    # 1 if none of its loads runs ahead.
    stages: int


class Reading(Struct, frozen=True, kw_only=True):
    """What a kernel's IR shows beyond the figures that the model prices."""

    loops: tuple[Loop, ...] = ()
    # What the arguments do not settle, and what is likely to cost time. Each is a sentence.
    assumed: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Of all the launch's dots, or without any, of its arithmetic on tensors. 0 if a loop or a
    # branch depends on data, or the sample cannot give the total.
    flops: int = 0
    # The buffers that every supported Triton is certain to allocate.
    least_shared_bytes: int = 0


class Footprint(Struct, frozen=True, kw_only=True):
    """`programs` share out `tiles`; a tile takes `steps` rounds of loading and computing.

    With several loops, `steps` counts those of all, and a step is their weighted mean.
    """

    num_warps: int
    programs: int
    tiles: int
    steps: int
    # The work of the longest tile over that of the mean one.
    longest: float = 1.0
    # Depth of the software pipeline over those steps.
    stages: int
    # Elements in the largest tensor of the kernel body.
    tile_elements: int

    # Each input read once and each output written once.
    dram_bytes: int
    step_load_bytes: int
    tile_store_bytes: int
    # The widest loads and stores that alignment allows.
    load_width_bytes: int = 16
    store_width_bytes: int = 16
    # The unused rest of the cache lines that a step touches, and what it moves twice.
    step_wasted_bytes: int = 0
    # Loads and stores by single threads, padding included; 0 to work them out from the bytes.
    tile_accesses: int = 0
    # Loads that a program waits for before it can start on its steps.
    tile_lookups: int = 0
    # Small loads that each step of a pipelined dot waits for.
    step_lookups: int = 0
    # What a tile reads a second time, and finds in L2 if it is still there.
    tile_reread_bytes: int = 0
    raster: Raster | None = None

    # The dot with the most work, and the others.
    dot: Dot | None = None
    other_dots: tuple[Dot, ...] = ()
    # Instructions of single threads, apart from loads and stores. With a dot, those that come
    # between the dots of a step are counted apart.
    tile_vector_ops: int = 0
    step_vector_ops: int = 0
    # Rounds of reducing, one after another, and the barriers of those that cross warps.
    tile_reductions: int = 0
    tile_barriers: int = 0
    # Partial sums down the columns that warps hand to each other. They conflict in shared memory.
    tile_column_sums: int = 0
    # What goes through shared memory to change its layout among the threads.
    tile_shuffled_bytes: int = 0

    # What one program cannot avoid holding in registers at once.
    live_bytes: int = 0
    # What it likely holds, in fp32: a step's tile, what it keeps from step to step, and its
    # threads' copies of vectors that all rows share. With a dot, `carried_bytes` is all that it
    # holds beside that dot's accumulators.
    working_bytes: int = 0
    carried_bytes: int = 0
    vector_bytes: int = 0
    # The rows that each thread has a share of.
    thread_rows: int = 1
    # The loads and stores that all its threads issue in a step, padding included; 0 if unknown.
    step_accesses: int = 0
    # Further ones of single values, which use the addresses of those.
    step_edges: int = 0
    # Shared memory for one stage of the load pipeline, and for staging the output beside it.
    step_buffer_bytes: int = 0
    store_buffer_bytes: int = 0
    # The part of a stage that loads wider than `load_width_bytes`, and how wide.
    wide_buffer_bytes: int = 0
    wide_load_bytes: int = 16
    # The least scratch for handing a tile to other threads while the pipeline's buffers are held.
    exchange_bytes: int = 0
    # What is likely to lie beside the pipeline: operands that no step loads, and partial sums.
    other_buffer_bytes: int = 0
    maxnreg: int | None = None
    waves_per_eu: int = 0

    # The config's other launches, if it has any.
    minor: tuple["Footprint", ...] = ()
    # Each program takes part in a programmatic dependent launch.
    dependent: bool = False
    # It is timed by itself on flushed caches, as the decorator does it, and not in a CUDA graph.
    flushed: bool = False
    # None for one that was written by hand.
    reading: Reading | None = None
