"""From a sample of a launch to the footprint of each config that shares its IR."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Dot, Footprint, Loop, Reading
from tunekit.core.problem import Unit
from tunekit.ir import instructions, liveness, notes
from tunekit.ir.accesses import LINE_BYTES, SECTOR_BYTES, Access, waits
from tunekit.ir.instructions import Layout
from tunekit.ir.pipeline import ASYNC_BYTES, Pipeline
from tunekit.ir.program import DOTS, REDUCTIONS, origin, precision
from tunekit.ir.sampling import Sample
from tunekit.ir.syntax import Op, Value, closure
from tunekit.model.resources import READ_IN_PLACE, dot_instruction

# The products that each precision makes of an fp32 dot, and their unit.
_PRECISIONS: dict[str, tuple[int, Unit]] = {
    "tf32": (1, "tf32"),
    "tf32x3": (3, "tf32"),
    "bf16x3": (3, "fp16"),
    "bf16x6": (6, "fp16"),
}


class Profile:
    """All that does not depend on `num_warps` and `num_stages`. Counts are for one program."""

    def __init__(self, sample: Sample, device: Device) -> None:
        self._sample, self._device, program = sample, device, sample.program
        self._ops = ops = [op for op in program.function.ops if sample.count(op)]
        dots = [op for op in ops if op.name in DOTS]
        feeding = closure((v for op in dots for v in op.operands[:2]), _operands)
        self._accesses = [Access.of(site, sample, feeding) for site in sample.sites]
        self._reductions = [op for op in ops if op.name in REDUCTIONS]
        self._in_matrix = program.downstream([op.results[0] for op in dots])
        self._dots = {op: self._dot(op, feeding) for op in dots}
        self._costs = {op: instructions.cost(op, program) for op in ops}
        work = {op: d.per_step * d.m * d.n * d.k for op, d in self._dots.items()}
        vector_ops = sum(sample.count(op) * n * each for op, (n, each) in self._costs.items())
        scalar = all(dot.unit == "fp32" and not op.loop for op, dot in self._dots.items())
        if scalar and sum(work.values()) < vector_ops:
            # A small product on the vector units is one more piece of vector work.
            self._costs |= {op: (round(work[op] / sample.count(op)), 1) for op in dots}
            self._dots = {}

        self._pipelines = {
            loop: Pipeline(loop, self._accesses, program)
            for loop in program.loops
            if sample.steps(loop) and program.is_innermost(loop)
        }
        self._choose_steps(work if self._dots else {})
        self._spread = {} if self._dots else instructions.broadcasts(ops, program)
        self._vector_ops: Counter[tuple[int, bool, Any]] = Counter()
        for op, (elements, each) in self._costs.items():
            between = bool(self._dots) and (
                op.loop in self._stepping or not any(d.loop for d in dots)
            )
            if elements:
                kind = elements, between, self._spread.get(op)
                self._vector_ops[kind] += each * sample.count(op)  # type: ignore[assignment]
        self._held = liveness.peak(program, self._held_bytes())
        self._base = self._footprint()
        self._by_warps: dict[int, Footprint] = {}

    def footprint(self, options: Config) -> Footprint:
        arch, warps, asked = (
            self._device.arch,
            options.count("num_warps"),
            options.count("num_stages"),
        )
        if warps not in self._by_warps:
            self._by_warps[warps] = self._with_warps(warps)
        base = self._by_warps[warps]
        assert base.reading is not None
        stages = {loop: pipeline.stages(asked) for loop, pipeline in self._pipelines.items()}
        # A loop that always takes fewer steps than it has stages may be folded away.
        lasting = (
            p for loop, p in self._pipelines.items() if self._most_trips[loop] >= stages[loop]
        )
        reading = replace(
            base.reading,
            loops=tuple(
                replace(each, stages=stages.get(op, 1)) for op, each in self._loops.items()
            ),
            least_shared_bytes=max((p.least_bytes(asked, warps, arch) for p in lasting), default=0),
        )
        return replace(
            base,
            stages=stages[self._main] if self._main else 1,
            maxnreg=options.count("maxnreg") if options.get("maxnreg") else None,
            waves_per_eu=options.count("waves_per_eu") if options.get("waves_per_eu") else 0,
            reading=reading,
        )

    def _dot(self, op: Op, feeding: set[Value]) -> Dot:
        """`per_step` is for the whole program, until the steps are known."""
        left, (*batch, m, n) = op.operands[0], op.results[0].type.shape
        products, unit = _PRECISIONS.get(precision(op), (1, "fp32"))
        if left.type.bits != 32:
            products, unit = 1, "fp16" if left.type.bits < 32 else "fp32"
        source = origin(left).op
        return Dot(
            m=m,
            n=n,
            k=left.type.shape[-1],
            unit=unit if unit in self._device.tflops else "fp32",
            item_bytes=left.type.item_bytes,
            per_step=self._sample.count(op) * products * (batch[0] if batch else 1),
            computed=source not in self._sample.program.sites,
            chained=op.results[0] in feeding or not self._in_matrix.isdisjoint(op.operands[:2]),
            # Triton lets only an accumulator of floats run on, if nothing else in the step uses it
            # and the right operand lies in the pipeline's buffers.
            awaited=not op.results[0].type.floating
            or any(user.name not in ("scf.yield", *DOTS) for user in op.results[0].users)
            or origin(op.operands[1]).op not in self._sample.program.sites,
        )

    def _choose_steps(self, work: dict[Op, float]) -> None:
        """The steps are those of the innermost loops that hold dots, or else that load."""
        sample, loads = self._sample, [a for a in self._accesses if a.site.reads]
        weights: dict[Op | None, float] = {}
        for shares in work, {a.site.op: a.moved_bytes for a in loads}:
            for op, share in shares.items() if not weights else ():
                if op.loop in self._pipelines:
                    weights[op.loop] = weights.get(op.loop, 0) + share
        self._stepping = [loop for loop in weights if loop]
        self._main = max(weights, key=weights.__getitem__, default=None)
        outer = self._main and self._main.loop
        # The turns of a persistent loop are tiles, which the programs share out.
        shared_out = sample.persistent.get(outer, 0) if outer else 0
        self._outer = outer if shared_out else None
        self._tiles = max(shared_out, sample.programs)
        # From one program's counts to one tile's.
        self._scale = 1 / sample.steps(outer) if outer and shared_out else 1
        steps = sum(map(sample.steps, self._stepping))
        self._steps = max(round(steps * self._scale), 1)
        most = max(sum(t.runs[loop.blocks[-1]] for loop in self._stepping) for t in sample.traces)
        self._longest = max(most / steps, 1) if steps and not shared_out else 1.0
        self._most_trips = {loop: max(sample.trips(loop)) for loop in self._pipelines}
        in_main = [a for a in loads if a.site.op.loop is self._main] or loads
        self._step_loads = [a for a in in_main if a.feeds_dot] if self._dots else []
        self._step_loads = self._step_loads or [a for a in in_main if not a.cached] or in_main

    def _held_bytes(self) -> Callable[[Value], int]:
        program = self._sample.program
        elsewhere = {a.site.op.results[0] for a in self._accesses if a.operand_of and self._dots}
        elsewhere |= {origin(op.operands[1]) for op in self._dots}
        if not self._dots:
            # Vectors that all rows share are counted by themselves.
            own = [a.site.op.results[0] for a in self._accesses if a.site.reads and not a.cached]
            common = [a.site.op.results[0] for a in self._accesses if a.cached]
            elsewhere = program.downstream(common) - program.downstream(own)

        def size(value: Value) -> int:
            if value in program.indices or value in elsewhere or value.type.bits == 1:
                return 0
            return value.type.size_bytes if self._dots else 4 * value.type.elements

        return size

    def _total(self, values: Iterable[float]) -> int:
        return round(sum(values) * self._scale)

    def _footprint(self) -> Footprint:
        sample, steps, dots = self._sample, self._steps, self._dots
        loads = [a for a in self._accesses if a.site.reads and (dots or not a.cached)]
        stores = [a for a in self._accesses if not a.site.reads]
        carried, working, at_once = self._held
        # L1 looks up one line at a time. A dot's small vectors only add their sectors to L2's work.
        wasted = [
            a.wasted_bytes(SECTOR_BYTES if dots and len(a.site.tile.shape) < 2 else LINE_BYTES)
            for a in (loads if dots else loads + stores)
        ]
        self._loops = {
            loop: self._loop(loop) for loop in sample.program.loops if sample.count(loop)
        }
        footprint = Footprint(
            num_warps=1,
            programs=sample.programs,
            tiles=self._tiles,
            steps=steps,
            longest=self._longest,
            stages=1,
            tile_elements=max((v.type.elements for op in self._ops for v in op.results), default=1),
            dram_bytes=sample.dram_bytes(),
            step_load_bytes=self._total(a.moved_bytes / steps for a in loads),
            step_wasted_bytes=self._total(each / steps for each in wasted),
            tile_store_bytes=self._total(a.moved_bytes * (1 + a.site.atomic) for a in stores),
            load_width_bytes=_narrowest(self._step_loads),
            store_width_bytes=_narrowest(stores),
            tile_lookups=self._total(self._lookups()),
            tile_reread_bytes=self._total([sample.reread_bytes()]),
            live_bytes=working * (at_once and not dots),
            working_bytes=working,
            carried_bytes=carried,
            reading=Reading(
                assumed=tuple(notes.assumptions(sample)),
                warnings=tuple(notes.warnings(sample, self._accesses, dots, self._device.arch)),
                flops=instructions.flops(sample),
            ),
        )
        return self._with_dots(footprint) if dots else footprint

    def _lookups(self) -> Iterator[float]:
        """The waits for memory beyond the one of each step."""
        sample = self._sample
        for block, count in {op.block: sample.count(op) for op in self._ops}.items():
            if block.parent not in self._stepping:
                yield count * waits(block, sample)
            elif not self._dots:
                yield count * max(waits(block, sample) - 1, 0)
        entries = sum(map(sample.count, self._stepping))
        if not entries:
            yield -min(sum(a.runs for a in self._accesses if a.site.reads and not a.cached), 1)
        elif self._dots:
            # Each further loop fills its pipeline anew, as does each tile unless it is flattened.
            unflattened = self._outer is not None and "tt.flatten" not in self._outer.text
            yield max(entries + (unflattened - 1) / self._scale, 0)

    def _loop(self, loop: Op) -> Loop:
        trips, inside = self._sample.trips(loop), [op for op in self._ops if op.loop is loop]
        sites = [a.site for a in self._accesses if a.site.op.loop is loop]
        return Loop(
            place=self._sample.program.function.place(loop),
            least_trips=round(min(trips), 2),
            most_trips=round(max(trips), 2),
            loads=sum(site.reads for site in sites),
            stores=sum(not site.reads for site in sites),
            dots=sum(op.name in DOTS for op in inside),
            reductions=sum(op.name in REDUCTIONS for op in inside),
            stages=1,
        )

    def _with_dots(self, footprint: Footprint) -> Footprint:
        tma = self._device.arch.tma
        merged: dict[Dot, float] = {}
        awaited = any(dot.awaited for op, dot in self._dots.items() if op.loop is self._main)
        for dot in self._dots.values():
            kind = replace(dot, per_step=1.0, awaited=awaited)
            merged[kind] = merged.get(kind, 0) + dot.per_step * self._scale / self._steps
        dots = [replace(kind, per_step=per_step) for kind, per_step in merged.items()]
        main, *others = sorted(dots, key=lambda dot: -dot.per_step * dot.m * dot.n * dot.k)
        main = replace(
            main,
            tma=tma and bool(self._step_loads) and all(a.site.descriptor for a in self._step_loads),
            ragged=any(self._is_ragged(access) for access in self._step_loads),
        )
        staged = self._pipelines[self._main].loads if self._main else []
        buffered = {access.site.op for access in staged}
        # A left operand that is computed stays in registers.
        operands = {
            op: {origin(v) for v in op.operands[dot.computed : 2] if origin(v).op not in buffered}
            for op, dot in self._dots.items()
        }
        in_main = [
            values for op, values in operands.items() if self._main and op.loop is self._main
        ]
        together = [set[Value]().union(*in_main)] if in_main else operands.values()
        unstaged = max(sum(value.type.size_bytes for value in values) for values in together)
        stores = (a.site for a in self._accesses if a.site.descriptor and not a.site.reads)
        held_bytes = footprint.carried_bytes + footprint.working_bytes
        held_bytes += liveness.pointer_bytes(self._main) if self._main else 0
        return replace(
            footprint,
            dot=main,
            other_dots=tuple(others),
            raster=self._sample.raster(self._tiles),
            carried_bytes=max(held_bytes - 4 * main.m * main.n, 0),
            step_buffer_bytes=sum(a.site.tile.size_bytes for a in staged) or unstaged,
            other_buffer_bytes=unstaged * bool(staged),
            # After the last loop, a store reuses the pipeline's buffers.
            store_buffer_bytes=max(
                (s.tile.size_bytes * tma for s in stores if s.op.loop), default=0
            ),
        )

    def _is_ragged(self, access: Access) -> bool:
        """Whether its mask changes from step to step."""
        mask = access.site.mask
        return bool(mask and mask.op and self._main and mask.op.loop is self._main)

    def _with_warps(self, warps: int) -> Footprint:
        base, sample, lanes = self._base, self._sample, self._device.arch.lanes
        threads = warps * lanes
        lead = max(self._step_loads or self._accesses, key=lambda a: a.moved_bytes, default=None)
        shape, axis = (lead.site.tile.shape, lead.pattern.axis) if lead else ((), None)
        layout = Layout(
            threads, lanes, -1 if axis is None else axis - len(shape), lead.owned if lead else 1
        )
        ops = [0.0, 0.0]
        if len(shape) == 1 and any(math.prod(s) > shape[0] for s, _ in self._spread.values()):
            # No load decides the layout of an outer product, so it keeps Triton's default. Each
            # thread fetches its own copies of the vectors' values.
            layout = Layout(threads, lanes, -1, 1)
            for access in self._accesses:
                if spread := self._spread.get(access.site.op):
                    ops[0] += access.runs * access.site.tile.elements * layout.spread(*spread)[0]
        crossings = [
            (sample.count(op), instructions.crossing(op, layout, self._is_in_matrix(op)))
            for op in self._reductions
        ]
        for (elements, between, spread), count in self._vector_ops.items():
            copies = layout.spread(*spread)[0] if spread else 1
            ops[between] += count * max(elements * copies, threads)
        ops[bool(base.dot)] += sum(count * each.instructions for count, each in crossings)
        staged = self._pipelines[self._main].loads if self._main else []
        wide = [a for a in staged if a.width_bytes(threads) >= ASYNC_BYTES]
        fields: dict[str, Any] = {
            "num_warps": warps,
            "tile_vector_ops": self._total(ops[:1]),
            "step_vector_ops": self._total([ops[1] / base.steps]),
            "tile_reductions": self._total(count * each.rounds for count, each in crossings),
            "tile_barriers": self._total(count * each.barriers for count, each in crossings),
            "tile_column_sums": self._total(count * each.column_sums for count, each in crossings),
        }
        if base.dot is None:
            fields |= self._stream_fields(layout, shape)
            fields["step_buffer_bytes"] = sum(a.site.tile.size_bytes for a in wide)
            fields["other_buffer_bytes"] = 4 * max((c.column_sums for _, c in crossings), default=0)
            return replace(base, **fields)
        fields["tile_shuffled_bytes"] = self._total(self._restaged_bytes(warps))
        if base.load_width_bytes < ASYNC_BYTES and wide:
            fields["wide_buffer_bytes"] = sum(a.site.tile.size_bytes for a in wide)
            fields["wide_load_bytes"] = _narrowest(wide)
        elif wide:
            # A vector with under 4 bytes for each thread is left out of the pipeline.
            fields["step_lookups"] = int(len(wide) < len(staged))
        return replace(base, **fields)

    def _restaged_bytes(self, warps: int) -> Iterator[float]:
        """Right operands that go through the registers and back to shared memory."""
        for op, dot in self._dots.items():
            right = op.operands[1]
            sources = closure([right], _operands)
            loads = [a for a in self._accesses if a.site.reads and a.site.op.results[0] in sources]
            load = max(loads, key=lambda a: a.site.tile.size_bytes, default=None)
            in_place = dot_instruction(dot, warps, self._device.arch) in READ_IN_PLACE
            turns = sum(v.op is not None and v.op.name == "tt.trans" for v in sources)
            along_n = load and load.pattern.axis == len(load.site.tile.shape) - 1 - turns % 2
            if along_n and dot.item_bytes == 1:
                # The matrix units transpose only 16-bit values. Bytes are moved one at a time,
                # and each takes as long as a whole vector.
                yield self._sample.count(op) * right.type.elements * (16 if in_place else 4)
            elif origin(right).op not in self._sample.program.sites:
                yield self._sample.count(op) * right.type.size_bytes

    def _is_in_matrix(self, op: Op) -> bool:
        return bool(self._dots) and op.operands[0] in self._in_matrix

    def _stream_fields(self, layout: Layout, shape: tuple[int, ...]) -> dict[str, int]:
        threads, accesses = layout.threads, self._accesses
        elements = max((a.site.tile.elements for a in self._step_loads), default=1)
        width = shape[layout.axis] if shape else 1
        # Each row of threads has its own copy of a vector that all rows share.
        columns = max(width, min(threads * layout.vector, elements))

        def issued(access: Access) -> int:
            shared = access.site.tile.elements == width < elements
            return max(access.issued(threads), shared * columns // access.vector)

        in_step = [a for a in accesses if a.site.op.loop is self._main and a.site.tile.shape]
        # Accesses through the same pointers share their addresses.
        distinct = {access.site.address[0]: access for access in reversed(in_step)}.values()
        step_accesses = sum(map(issued, distinct))
        vectors = [a for a in accesses if a.cached and a.site.tile.elements == width]
        turned = [
            a
            for a in accesses
            if len(shape) > 1 and a.site.tile.elements == elements and a.pattern.axis is not None
            if a.pattern.axis - len(a.site.tile.shape) != layout.axis
            # A store of wider values gives each thread fewer of them than the loads did.
            or (not a.site.reads and a.owned < min(layout.vector, elements // threads))
        ]
        repeated = (a.repeated_bytes(threads) / self._steps for a in accesses if not a.cached)
        return {
            "step_wasted_bytes": self._base.step_wasted_bytes + self._total(repeated),
            "tile_accesses": self._total(a.runs * issued(a) for a in accesses),
            "tile_shuffled_bytes": self._total(a.runs * a.site.tile.size_bytes for a in turned),
            "step_accesses": step_accesses,
            "step_edges": sum(map(issued, in_step)) - step_accesses,
            "vector_bytes": 4 * columns * len({self._sample.tensor(a.site) for a in vectors}),
            "thread_rows": max(elements // columns, 1),
        }


def _operands(value: Value) -> list[Value]:
    """Within one step: what a loop carries is not followed."""
    return value.op.operands if value.op and not value.inflow else []


def _narrowest(accesses: list[Access]) -> int:
    """The width of those that move much of the data."""
    most = max((access.moved_bytes for access in accesses), default=0)
    large = [access for access in accesses if access.moved_bytes >= most / 16]
    return min((access.vector * access.site.tile.item_bytes for access in large), default=16)
