"""The processes that train one policy together. With only one, nothing here does anything."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from pipeline.collectives import gather_objects, gather_tensors, in_process_group, sendable
from pipeline.engine.moments import Moments
from pipeline.engine.statistics import moments_of
from pipeline.train.runs.saved_chains import chain_to_config
from pipeline.transforms import Compose, Transform, sharing
from pipeline.transforms.base import leaves_of

T = TypeVar("T")
# These options may be each rank's own. So may a folder be left out, on all ranks but the first.
_OWN_OPTIONS = ("out", "chain", "chain_at", "env_kwargs", "device", "workers", "threads")
# Nothing tells a slow rank from one that builds no trainer. After so many seconds, a rank says that
# it waits, and gives up.
_SILENCE, _PATIENCE = 2.0, 20.0
_MEETING = "pipeline/meeting"


class Ranks:
    """Those of the default process group. Every rank has to make the same calls, in one order."""

    def __init__(self, together: bool = True) -> None:
        joins = together and in_process_group()
        self.rank = distributed.get_rank() if joins else 0
        self.size = distributed.get_world_size() if joins else 1

    def own_seed(self, *numbers: int) -> int:
        """Return the first number on rank 0, and on the others an unrelated seed for each."""
        if not self.rank:
            return numbers[0]
        return int(np.random.SeedSequence([self.rank, *numbers]).generate_state(1)[0])

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = sendable(tensor).clone()
        with _naming_lost_ranks():
            distributed.all_reduce(total)
        return total.to(tensor.device)

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def wait(self) -> None:
        self.any(False)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        with _naming_lost_ranks():
            return gather_objects(value)

    def from_first(self, function: Callable[[], T]) -> T:
        """Call it on rank 0 alone. All ranks get its result, or its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if not self.rank:
            try:
                outcome[0] = function()
            except (OSError, ValueError) as error:
                outcome[1] = error
        with _naming_lost_ranks():
            distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        for tensor in tensors:
            sent = sendable(tensor).clone(memory_format=torch.contiguous_format)
            with _naming_lost_ranks():
                distributed.broadcast(sent, 0)
            tensor.copy_(sent)

    def difference(self, describe: Callable[[], Mapping[str, object]]) -> str | None:
        """Tell all ranks the first way in which their descriptions differ, if there is one."""
        if self.size == 1:
            return None
        own = {name: repr(value) for name, value in describe().items()}
        digest = int.from_bytes(hashlib.sha256(repr(own).encode()).digest()[:7], "little")
        with _naming_lost_ranks():
            if (gather_tensors(torch.tensor(digest)) == digest).all():
                return None
        first, *others = self.gather(own)
        rank, name = next(
            (i, n) for i, x in enumerate(others) for n in first | x if first.get(n) != x.get(n)
        )
        return (
            f"The ranks differ in {name}: rank 0 has {first.get(name)!s:.300}, and rank {rank + 1} "
            f"has {others[rank].get(name)!s:.300}."
        )

    def check_same_chains(self, chains: Sequence[Compose]) -> None:
        if difference := self.difference(
            lambda: {"their chains": [chain_to_config(each)["transforms"] for each in chains]}
        ):
            raise ValueError(f"{difference} Make each edit on all ranks, with the same values.")

    def copy_chains_from_first(self, chains: Sequence[Compose]) -> None:
        """Give all ranks rank 0's weights and statistics, whose samples then count once."""
        if self.size > 1:
            states = self.from_first(
                lambda: [{n: x.cpu() for n, x in each.state_dict().items()} for each in chains]
            )
            for chain, state in zip(chains, states):
                chain.load_state_dict(state)

    def merge_statistics(self, chains: Iterable[Transform]) -> None:
        if self.size > 1:
            with _naming_lost_ranks():
                sharing.all_reduce(_moments_in(chains), None)

    def note_equal_statistics(self, chains: Iterable[Transform]) -> None:
        """All ranks have learned from the same samples, which are to count once."""
        if self.size > 1:
            for moments in _moments_in(chains):
                sharing.mark_as_agreed(moments)


def ranks_for(options: Mapping[str, Any], together: bool | None) -> Ranks:
    """Return the ranks that train with this one. In a sweep, each trains alone.

    A sweep has a folder for each rank, or else other options and no folder at all.

    Args:
        together: ``None`` is true, but gives up on ranks that do not come.
    """
    ranks = Ranks(together is not False)
    if ranks.size > 1:
        _meet(ranks, _PATIENCE if together is None else math.inf)
    given = ranks.gather(options["out"])
    folders = sorted({str(Path(each)) for each in given if each is not None})
    difference = ranks.difference(lambda: {n: options[n] for n in options if n not in _OWN_OPTIONS})
    if len(folders) < 2 and not difference:
        return ranks
    if len(folders) < ranks.size and (folders or together):
        raise ValueError(
            f"{difference or f'The ranks differ in out: they have {folders}.'} For one policy, "
            "give all ranks the same options: each derives its own random streams from the seed. "
            "For a policy on each rank, pass distributed=False."
        )
    warnings.warn(
        f"{difference or 'The ranks have different folders.'} So each trains a policy of its own. "
        "If you mean that, pass distributed=False.",
        stacklevel=3,
    )
    return Ranks(together=False)


def _meet(ranks: Ranks, patience: float) -> None:
    """Wait until all ranks are here.

    They meet in the group's store. A collective would pair up with whatever an absent rank calls
    next, and could not be taken back.
    """
    advice = "To train on this rank alone, pass distributed=False."
    started, has_told = time.monotonic(), False
    try:
        meeting = _Meeting(ranks)
        while absent := meeting.absent():
            waited = time.monotonic() - started
            if waited > patience and meeting.leave():
                raise TimeoutError(
                    f"The ranks {absent} of the process group built no Trainer within "
                    f"{patience:g} seconds of this one. {advice} To wait for slow ranks, pass "
                    "distributed=True."
                )
            if waited > _SILENCE and not has_told:
                print(f"Waiting for a Trainer on the ranks {absent}. {advice}", file=sys.stderr)
                has_told = True
            time.sleep(0.02)
    except distributed.DistError as error:
        raise RuntimeError(f"Another rank has ended, and built no Trainer. {advice}") from error


class _Meeting:
    """Joins the next meeting. The store has the number of meetings so far, and who is waiting."""

    def __init__(self, ranks: Ranks) -> None:
        world: Any = distributed.group.WORLD
        self._store, self._ranks = world.get_group_store(), ranks
        self._store.compare_set(_MEETING, "", json.dumps([0, []]))
        self._number, waiting = self._read()
        while True:
            joined = sorted({*waiting, ranks.rank})
            after = [self._number + 1, []] if len(joined) == ranks.size else [self._number, joined]
            if self._swap([self._number, waiting], after):
                return
            waiting = self._read()[1]

    def absent(self) -> list[int]:
        number, waiting = self._read()
        return sorted(set(range(self._ranks.size)) - set(waiting)) if number == self._number else []

    def leave(self) -> bool:
        """Stop waiting, unless another rank has just come or gone."""
        number, waiting = self._read()
        others = [rank for rank in waiting if rank != self._ranks.rank]
        return number == self._number and self._swap([number, waiting], [number, others])

    def _read(self) -> list[Any]:
        return json.loads(self._store.get(_MEETING))

    def _swap(self, before: list[Any], after: list[Any]) -> bool:
        text = json.dumps(after)
        return self._store.compare_set(_MEETING, json.dumps(before), text) == text.encode()


def _moments_in(chains: Iterable[Transform]) -> list[Moments]:
    every = (leaf.statistics for chain in chains for leaf in leaves_of(chain))
    return [moments_of(each) for each in every if each is not None]


@contextlib.contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "Another rank has stopped or does not answer, so this one stops too. The last "
            f"checkpoint is intact. {' '.join(str(error).split()):.200}"
        ) from error
