"""Is a config's result right? By a reference where there is one, else by what configs agree on."""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.core.config import Config
from tunekit.core.tolerance import Tolerance
from tunekit.measure import compare
from tunekit.measure.buffers import Buffers, Slot, comparable
from tunekit.measure.compare import BF16_EPSILON, TF32_EPSILON, Error, Limit, Written
from tunekit.measure.votes import Votes

# Why an output went unchecked.
NO_AGREEMENT = "the configs reach no clear agreement"
OTHER_LAYOUT = "its layout depends on the config"
STRAYS = "every config writes outside it"
CHANGED_INPUT = "every config changes it, and the reference only reads it"
CONSTANT_INPUT = "this input's values were all equal"
_SCRATCH = (
    "only some configs write to it, and this one differs from most. If it is scratch memory, "
    "leave it out of check="
)
_NOTHING = Written(0, 0.0)


class _Expected(NamedTuple):
    # A result is right if it is near any of these.
    answers: Sequence[Tensor]
    typical: float
    # The reference's own error in the kernel's dtypes.
    own: Error


class _Observed(NamedTuple):
    grid: Sequence[int]
    # The outputs that were known at the time, and what it wrote to those that are voted on.
    outputs: dict[Slot, Written | None]
    stray_bytes: dict[Slot, int]


class Validator:
    """`check` names the outputs to check, or is True for all and False for none.

    If the outputs are `declared`, a config that writes anything else is wrong.
    """

    def __init__(
        self,
        buffers: Buffers,
        tolerance: Tolerance,
        keep: Callable[[Tensor], Tensor] = torch.clone,
        check: bool | Sequence[str] = True,
        declared: bool = False,
    ) -> None:
        self.buffers = buffers
        # Whether any config so far computes on the matrix units.
        self.matrix_units = False
        # The arguments that the reference reads, and gives no result for.
        self.read_only: set[Slot] = set()
        # The names in `restore_value`, which a config may use as scratch memory.
        self.overwritable: Collection[str] = ()
        self._tolerance, self._keep, self._check, self._declared = tolerance, keep, check, declared
        self._expected: dict[Slot, _Expected] = {}
        self._observed: dict[Config, _Observed] = {}
        # By slot, and by whether the limit is the strict one.
        self._votes: dict[tuple[Slot, bool], Votes] = {}
        # For each expected slot, the configs that meet its strict limit (None) or why they do not.
        self._precision: dict[Slot, dict[Config, str | None]] = {}
        self._rejected: dict[Config, str] = {}
        # The results of those that the reference rejected, to tell if they agree with each other.
        self._rejected_votes: dict[Slot, Votes] = {}

    @property
    def watched(self) -> list[Slot]:
        """The outputs to check. If `check` names none that is written, all are."""
        if isinstance(self._check, bool):
            return self.buffers.outputs if self._check else []
        named = [slot for slot in self.buffers.outputs if set(slot.names) & set(self._check)]
        return named or self.buffers.outputs

    @property
    def constant_inputs(self) -> list[Slot]:
        """A config that reads one of these in the wrong places gives the right result."""
        inputs = (slot for slot in self.buffers.inputs if slot.work.numel() > 1)
        slow = self.buffers.backed_up_on_host
        return [s for s in inputs if compare.is_constant(s.work if slow else s.initial())]

    def expect(self, slot: Slot, plain: Tensor, wide: Tensor | None) -> None:
        """Set an output's right answer: the reference's in the kernel's dtypes, and in wider."""
        plain = comparable(plain)
        truth = plain if wide is None else comparable(wide)
        typical = compare.written(truth, slot.initial()).typical
        own = compare.error(plain, truth, Limit(0, 0, 1, typical or 1))
        if own.worst and not (own.worst < 1 and slot.work.is_floating_point()):
            # An overflow, or another rounding to an integer, must not excuse everything.
            self._expected[slot] = _Expected([truth, plain], typical, Error())
        else:
            self._expected[slot] = _Expected([truth], typical, own)
        for config, observed in self._observed.items():
            # A config that was checked before this was known as an output did not write it.
            if slot not in observed.outputs and (mismatch := self.mismatch(slot, slot.initial())):
                self._rejected.setdefault(config, mismatch)

    def mismatch(self, slot: Slot, result: Tensor, strict: bool = False) -> str | None:
        """How a result differs from the reference's, if it does."""
        answers, typical, own = self._expected[slot]
        limit = self._limit(slot, strict, typical, own)
        if any(compare.error(result, answer, limit).within(limit) for answer in answers):
            return None
        return f"{slot.name}: {compare.describe_mismatch(result, answers[0], limit)}"

    def observe(
        self, config: Config, grid: Sequence[int] = (), skip: Sequence[Slot] = ()
    ) -> str | None:
        """Look at a launch that followed a marked reset. Returns its fault, if one shows yet."""
        changed = self.buffers.changed_inputs()
        if changed and self._declared:
            self.buffers.invalidate()
            return f"{changed[0].name}: it is an input, and the config writes to it"
        self.buffers.add_outputs(changed)
        if self._check is False:
            return None
        for slot in (slot for slot in self._expected if slot not in skip):
            if mismatch := self._against_reference(config, slot):
                self._observed.pop(config, None)
                return mismatch
        outputs: dict[Slot, Written | None] = dict.fromkeys([*self.buffers.outputs, *skip])
        for slot in self.watched:
            if slot not in self._expected and slot not in skip:
                outputs[slot] = self._vote(config, slot, grid)
        strays = self.buffers.stray_bytes()
        self._observed[config] = _Observed(grid, outputs, strays)
        # A reference describes the whole result. Without one, a view may be just a base address.
        described = (_stray_message(s, count) for s, count in strays.items() if s in self._expected)
        if message := next(described, None):
            self._rejected[config] = message
        return message

    def rejections(self, doubts: bool = True) -> dict[Config, str]:
        """The faults that show only beside other configs' results.

        With `doubts`, so are those that may be only another use of scratch memory.
        """
        reasons = dict(self._rejected)
        for slot in self._voted():
            writers = [c for c in self._observed if self._written(c, slot).elements]
            if slot in self.read_only and len(writers) < len(self._observed):
                message = f"{slot.name}: it is an input of the reference, and the config changes it"
                reasons = dict.fromkeys(writers, message) | reasons
                continue
            votes = self._deciding_votes(slot)
            for config, mismatch in votes.outvoted():
                if self._may_be_scratch(slot) and votes.only_one_side_wrote(config):
                    if doubts:
                        reasons.setdefault(config, f"{slot.name}: {_SCRATCH}")
                elif mismatch:
                    reasons.setdefault(config, mismatch)
        if not self._expected and any(map(self.informative, self._observed)):
            idle = (c for c in self._observed if self._is_idle(c))
            reasons = dict.fromkeys(idle, "it writes nothing, and other configs do") | reasons
        for verdicts in self._precision.values():
            if None in verdicts.values():
                reasons = {c: mismatch for c, mismatch in verdicts.items() if mismatch} | reasons
        strays = {c: seen.stray_bytes for c, seen in self._observed.items() if c not in reasons}
        for config, counts in strays.items():
            for slot, count in counts.items():
                if count > min(others.get(slot, 0) for others in strays.values()):
                    reasons.setdefault(config, _stray_message(slot, count))
        return reasons

    def consensus(self) -> str | None:
        """A remark for when the reference rejects every config, and they agree with each other."""
        for votes in self._rejected_votes.values() if not self._observed else ():
            labels = [vote.label for vote in votes.cast.values()]
            if len(labels) > 1 and len(set(labels)) == 1 and len(self._rejected_votes) == 1:
                return (
                    "All configs agree against the reference. Check that it computes from the "
                    "values that it is given, an output's too, or set rtol and atol"
                )
        return None

    def unanimous(self) -> bool:
        """Whether several configs have passed, and none gives another result than the rest."""
        labels = ({vote.label for vote in votes.cast.values()} for votes in self._votes.values())
        agreed = all(len(each) == 1 for each in labels)
        return len(self._observed) > 1 and agreed and not self.rejections()

    def informative(self, config: Config) -> bool:
        """Whether a fault could have shown: on nothing, zeros or NaN, any config seems right."""
        return any(self._typical(config, slot) for slot in self.watched)

    def unchecked(self, config: Config) -> dict[str, str]:
        """What is not known of a config that passed, as a reason for each output's name."""
        if self._check is False or not self.buffers.outputs:
            return {"all outputs": "check=False" if self._check is False else "none was written"}
        reasons = {}
        for slot in self.buffers.outputs:
            votes = self._deciding_votes(slot) if slot in self._voted() else None
            if slot not in self.watched and slot not in self._expected:
                reasons[slot.name] = "check= leaves it out"
            elif slot in self.read_only:
                if self._written(config, slot).elements:
                    reasons[slot.name] = CHANGED_INPUT
            elif votes and votes.majority() is None:
                reasons[slot.name] = NO_AGREEMENT
            elif votes and any(mismatch is None for _, mismatch in votes.outvoted()):
                reasons[slot.name] = OTHER_LAYOUT
            elif not self._typical(config, slot):
                reasons[slot.name] = "it holds only zeros or values that are not finite"
            elif votes and len(votes.cast) == 1:
                reasons[slot.name] = "no other config ran"
        if not self._declared:
            reasons |= dict.fromkeys((slot.name for slot in self.constant_inputs), CONSTANT_INPUT)
        strays = self._observed[config].stray_bytes if config in self._observed else {}
        if not self.buffers.sees_strays:
            reasons["memory outside the arguments"] = "the trials ran in place"
        return reasons | {slot.name: STRAYS for slot in strays}

    def _against_reference(self, config: Config, slot: Slot) -> str | None:
        strict = self._has_strict_limit(slot)
        imprecise = self.mismatch(slot, slot.work, strict)
        if mismatch := self.mismatch(slot, slot.work) if strict and imprecise else imprecise:
            if not self._observed:
                votes = self._rejected_votes.setdefault(slot, self._new_votes(slot, False))
                votes.add(config, slot.work, Written(0, self._expected[slot].typical), ())
            return mismatch
        self._rejected_votes.clear()
        self._precision.setdefault(slot, {})[config] = imprecise
        return None

    def _vote(self, config: Config, slot: Slot, grid: Sequence[int]) -> Written:
        written = compare.written(slot.work, slot.initial())
        for strict in {False, self._has_strict_limit(slot)}:
            if (slot, strict) not in self._votes:
                votes = self._votes[slot, strict] = self._new_votes(slot, strict)
                for earlier, observed in self._observed.items():
                    if slot not in observed.outputs:
                        votes.add(earlier, slot.initial(), _NOTHING, observed.grid)
            self._votes[slot, strict].add(config, slot.work, written, grid)
        return written

    def _new_votes(self, slot: Slot, strict: bool) -> Votes:
        # With a cycle, the buffers would be freed only by the garbage collector.
        limit = functools.partial(Validator._limit, weakref.proxy(self), slot, strict)
        return Votes(slot, limit, self._keep)

    def _voted(self) -> list[Slot]:
        return [s for s in self.watched if (s, False) in self._votes and s not in self._expected]

    def _deciding_votes(self, slot: Slot) -> Votes:
        """The vote under the strict limit if that has a majority, else under the loose one."""
        strict, loose = self._votes.get((slot, True)), self._votes[slot, False]
        complete = strict and len(strict.cast) == len(loose.cast)
        return strict if strict and complete and strict.majority() is not None else loose

    def _may_be_scratch(self, slot: Slot) -> bool:
        """An argument that `check` names, or the only output, is a result."""
        named = not set(slot.names).isdisjoint(self.overwritable)
        return named and self._check is True and len(self.watched) > 1

    def _typical(self, config: Config, slot: Slot) -> float:
        return (self._expected.get(slot) or self._written(config, slot)).typical

    def _written(self, config: Config, slot: Slot) -> Written:
        observed = self._observed.get(config)
        return (observed and observed.outputs.get(slot)) or _NOTHING

    def _is_idle(self, config: Config) -> bool:
        seen = self._observed[config].outputs
        return all(seen.get(slot, _NOTHING) == _NOTHING for slot in self.watched)

    def _has_strict_limit(self, slot: Slot) -> bool:
        return self._limit(slot, True, 1.0) != self._limit(slot, False, 1.0)

    def _limit(self, slot: Slot, strict: bool, typical: float, own: Error = Error()) -> Limit:  # noqa: B008
        """A kernel may round to its inputs' dtype on the way, which the loose limit allows for.

        The strict one is the output's own dtype's. It applies once other configs have met it.
        """
        dtype, typical = slot.work.dtype, typical or 1.0
        rtol, atol = self._tolerance.of(slot.names)
        if not dtype.is_floating_point:
            return Limit(atol or 0, math.inf, 0, 1)
        if rtol is not None or atol is not None:
            return Limit(1, math.inf, rtol or 0, (rtol or 0) * typical if atol is None else atol)
        if self._tolerance.slack:
            worst = max(torch.finfo(dtype).eps, self._tolerance.slack) + 2 * own.worst
            return Limit(worst, worst, 1, typical)

        eps = compare.epsilon(dtype)
        if self.matrix_units and dtype != torch.float64:
            eps = max(eps, TF32_EPSILON)
        if not strict or self.matrix_units:
            # Nothing accumulates in fewer bits than bf16 has.
            eps = max(eps, min(self._input_epsilon(), BF16_EPSILON))
        limit = compare.rounding_limit(eps, slot.work.numel(), typical)
        rms = limit.rms
        if strict and self.matrix_units and dtype.itemsize >= 4:
            # A dot rounds its operands, so of a wide output only a smaller mean error is asked.
            rms = min(rms, BF16_EPSILON / 2)
        return limit._replace(worst=limit.worst + 2 * own.worst, rms=rms + 2 * own.rms)

    def _input_epsilon(self) -> float:
        floats = [slot for slot in self.buffers.slots if slot.work.is_floating_point()]
        read = [slot for slot in floats if slot not in self.buffers.outputs] or floats
        return max(compare.epsilon(slot.work.dtype) for slot in read)


def _stray_message(slot: Slot, count: int) -> str:
    return f"{slot.name}: the config writes outside it, and changes {count} bytes there"


def widened(tensors: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """Copies one of these tensors in the dtype in which a reference gives the true answer."""
    # fp32 has at least 13 bits more than a 16-bit type, in half of float64's memory.
    narrow = any(t.is_floating_point() and t.element_size() < 4 for t in tensors)

    def widen(tensor: Tensor) -> Tensor:
        if not comparable(tensor).is_floating_point():
            return tensor.clone()
        wide = torch.float32 if narrow and tensor.dtype != torch.float64 else torch.float64
        return tensor.to(wide, copy=True)

    return widen
