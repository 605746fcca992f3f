"""Sharing jobs out among stations that may be lost at any moment."""

import queue
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tunekit.core.device import Device
from tunekit.core.errors import TunekitError
from tunekit.store.study import Study
from tunekit.workload.job import Job

# For a job, which may itself be what kills its stations, and for starting a station.
ATTEMPTS = 3

Results = Iterator[tuple[Job, Study]]


class Lost(TunekitError):
    """A station died, or could not be started."""


class Lane(Protocol):
    """The way to one station. Both calls block, and raise Lost."""

    def start(self) -> Device:
        """Open the station, or a new one in place of one that was lost."""

    def tune(self, job: Job) -> tuple[Study, list[str]]: ...


@dataclass(frozen=True)
class Crew:
    """Stations that all have one model of GPU, so that their times can be added and compared."""

    device: Device
    measured: bool
    size: int
    # Gives each job's study as it is finished.
    run: Callable[[Sequence[Job]], Results]
    note: str | None = None

    @classmethod
    def of(cls, lanes: Sequence[Lane], device: Device, measured: bool, note: str | None) -> "Crew":
        def run(jobs: Sequence[Job]) -> Results:
            return _Round(device, measured, jobs).results(lanes[: len(jobs)])

        return cls(device, measured, len(lanes), run, note)


class _Round:
    def __init__(self, device: Device, measured: bool, jobs: Sequence[Job]) -> None:
        self._device, self._measured, self._jobs = device, measured, jobs
        # Places in `jobs`, so that one that is tried again keeps its priority. -1 ends a lane.
        self._waiting: queue.PriorityQueue[int] = queue.PriorityQueue()
        # A place and what became of it, or None and why a lane gave up.
        self._events: queue.SimpleQueue[tuple[int | None, tuple[Study, list[str]] | Exception]]
        self._events = queue.SimpleQueue()

    def results(self, lanes: Sequence[Lane]) -> Results:
        for place in range(len(self._jobs)):
            self._waiting.put(place)
        for lane in lanes:
            # A daemon, since it may still be waiting for its station when the work is done.
            threading.Thread(target=self._serve, args=[lane], daemon=True).start()
        try:
            yield from self._collect(len(lanes))
        finally:
            for _ in lanes:
                self._waiting.put(-1)

    def _collect(self, lanes: int) -> Results:
        left, losses = len(self._jobs), Counter[int]()
        while left:
            place, outcome = self._events.get()
            if place is None:
                if not (lanes := lanes - 1):
                    raise TunekitError(f"{left} problems are left, and no worker: {outcome}")
                warnings.warn(f"going on with one worker less: {outcome}", stacklevel=2)
                continue
            job = self._jobs[place]
            if isinstance(outcome, Exception):
                losses[place] += 1
                if losses[place] < ATTEMPTS:
                    warnings.warn(f"{job} lost its worker, and is tried again", stacklevel=2)
                    self._waiting.put(place)
                    continue
                reason = f"it lost its worker {ATTEMPTS} times: {outcome}"
                outcome = job.failed(self._device, self._measured, reason), []
            for text in outcome[1]:
                warnings.warn(text, stacklevel=2)
            left -= 1
            yield job, outcome[0]

    def _serve(self, lane: Lane) -> None:
        try:
            while True:
                self._start(lane)
                try:
                    while (place := self._waiting.get()) >= 0:
                        self._events.put((place, lane.tune(self._jobs[place])))
                    return
                except Exception as error:
                    self._events.put((place, error))
        except Exception as error:
            self._events.put((None, error))

    def _start(self, lane: Lane) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                found = lane.start()
                break
            except Lost:
                if attempt == ATTEMPTS:
                    raise
        if found.name != self._device.name:
            raise Lost(f"it came up on {found.name}, not on {self._device.name}")
