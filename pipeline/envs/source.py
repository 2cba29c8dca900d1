"""What lies under an env's chains: a simulator, or a batch of envs, that takes and gives frames."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pipeline.arrays.checks import Checks, deferring_to
from pipeline.arrays.rows import Rows
from pipeline.engine.compiling.compiler import Compiler
from pipeline.engine.faults import FaultLog
from pipeline.engine.modes import plain_torch
from pipeline.envs.info_sums import InfoSums, Totals
from pipeline.envs.infos import Infos
from pipeline.envs.layout import Layout
from pipeline.envs.origin import Origin
from pipeline.envs.raw_marks import StepClock
from pipeline.errors import EnvStateError
from pipeline.keys import Frame

Options = dict[str, Any] | None  # Of a reset, as in Gymnasium.


class Watched:
    """Something whose edits count as edits of the envs around it, which it does not keep alive."""

    _watchers: Sequence[weakref.ref[Watched]] = ()

    def watch(self, inner: Watched) -> None:
        inner._watchers = [*(ref for ref in inner._watchers if ref()), weakref.ref(self)]

    def note_edit(self) -> None:
        for ref in self._watchers:
            if (watcher := ref()) is not None:
                watcher.note_edit()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watchers": ()}


@dataclass(slots=True)
class Simulation:
    """What a source has in common with all the envs around it.

    Attributes:
        moment: A new object each time that the simulators are about to move. An episode with
            another one has missed a step, through an error or a call on an inner env.
        generator: Of random actions, once the env has been seeded.
        faults: What the value checks of steps on tensors have flagged.
        compiler: Set by ``compile``.
        inference: The inference mode in which steps on tensors run, whatever the caller's is.
    """

    clock: StepClock
    moment: object = field(default_factory=object)
    generator: torch.Generator | None = None
    faults: FaultLog = field(default_factory=FaultLog)
    compiler: Compiler | None = None
    inference: bool = False
    is_closed: bool = False

    @contextlib.contextmanager
    def checking(self, rows: torch.Tensor, checks: Checks | None = None) -> Iterator[Checks]:
        """Run tensor code whose value checks, on these rows, are to be read without waiting."""
        checks = checks or Checks()
        checks.start(rows)
        with plain_torch(self.inference), deferring_to(checks):
            yield checks
            self.faults.add(checks)
        self.raise_faults(wait=False)

    def raise_faults(self, wait: bool) -> None:
        """Raise what a step has flagged. Its results were wrong, so the episodes are lost."""
        try:
            self.faults.read(wait)
        except Exception:
            self.moment = object()
            raise


class Source(Watched):
    """A subclass implements the first five methods. ``before`` is the frame where the env stands.

    Attributes:
        takes_tensors: Whether its frames hold tensors, and its rows come as masks.
        info: Of the last step or reset.
        info_sums: Gets the info of each step, once ``sum_info`` has been called.
    """

    can_reset_rows = True
    takes_tensors = False

    def __init__(self, batch: Sequence[int]) -> None:
        self.batch = torch.Size(batch)
        self.simulation = Simulation(StepClock(self.batch))
        self.info: Infos = None
        self.info_sums: InfoSums | None = None

    def describe(self) -> Layout:
        raise NotImplementedError

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        """Return the next frame, which holds the actions too.

        ``then_reset`` announces that the rows which end will be reset at once.
        """
        raise NotImplementedError

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        """Start episodes in these rows, and return their first frames as ``rows`` picks them."""
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    # Resets.

    def reset_ended(self, rows: Rows, before: Frame) -> Frame:
        """``reset``, for rows whose episodes the simulators have ended themselves."""
        return self.reset(rows, None, before)

    def check_rows(self, rows: Rows, is_plain: bool, before: Frame) -> None:
        """Raise if these rows cannot be reset alone. A plain reset has no seed and no options."""

    def awaits_seed(self) -> bool:
        """Whether a reset of the rows that end would pass a seed on, which no graph can do."""
        return False

    # What users and the trainer ask of the simulators.

    def check_open(self) -> None:
        if self.simulation.is_closed:
            raise EnvStateError("The env is closed. Build a new one.")

    def last_info(self) -> Infos:
        return self.info

    def last_raw(self) -> Frame:
        """Return the entries under "raw" of the step just taken, if the layout has any."""
        raise NotImplementedError

    def sum_info(self, names: Sequence[str]) -> Totals:
        """Sum these entries of the infos from now on, and return the sums since the last call."""
        earlier, self.info_sums = self.info_sums, InfoSums(names)
        return {} if earlier is None else earlier.totals()

    def reach(self, verb: str, name: str, argument: object) -> Any:
        """Look for ("has"), call, get or set an attribute of the simulators."""
        raise NotImplementedError

    def origin(self) -> Origin:
        raise NotImplementedError

    def set_evaluating(self, evaluating: bool) -> None:
        """Stop all inside it from learning, and put it in evaluation mode; or undo that."""

    def copies_episodes(self) -> bool:
        """Whether a pickled copy of the simulators goes on where they stand."""
        return True

    def holders(self) -> list[object]:
        """Return the objects in whose attributes a compiled step may leave tensors."""
        return [self, self.info_sums]
