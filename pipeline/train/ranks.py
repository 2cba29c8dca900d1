"""The processes that train one policy together. With only one, nothing here does anything."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from pipeline.collectives import gather_objects, gather_tensors, in_process_group, sendable
from pipeline.train.runs.saved_chains import chain_to_config
from pipeline.transforms import Compose, Transform, sharing
from pipeline.transforms.base import leaves_of
from pipeline.transforms.moments import Moments
from pipeline.transforms.statistics import moments_of

T = TypeVar("T")
# These options may be each rank's own. So may a folder be left out, on all ranks but the first.
_OWN_OPTIONS = ("out", "chain", "chain_at", "env_kwargs", "device", "workers", "threads")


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
        for tensor in tensors if self.size > 1 else ():
            sent = sendable(tensor).clone(memory_format=torch.contiguous_format)
            with _naming_lost_ranks():
                distributed.broadcast(sent, 0)
            tensor.copy_(sent)

    def difference(self, describe: Callable[[], Mapping[str, Any]]) -> str | None:
        """Tell all ranks the first way in which their descriptions differ, if there is one."""
        if self.size == 1:
            return None
        own = {name: repr(value) for name, value in describe().items()}
        digest = int.from_bytes(hashlib.sha256(repr(own).encode()).digest()[:7], "little")
        with _naming_lost_ranks():
            if (gather_tensors(torch.tensor(digest)) == digest).all():
                return None
        first, *others = self.gather(own)
        rank, name = next((i, n) for i, x in enumerate(others) for n in first if first[n] != x[n])
        return (
            f"The ranks differ in {name}: rank 0 has {first[name]:.300}, and rank {rank + 1} has "
            f"{others[rank][name]:.300}."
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
        for moments in _moments_in(chains) if self.size > 1 else ():
            sharing.mark_as_agreed(moments)


def ranks_for(options: Mapping[str, Any], together: bool) -> Ranks:
    """Ranks with other options or folders are a sweep, and each trains alone."""
    ranks = Ranks(together)
    folders = {str(each) for each in ranks.gather(options["out"]) if each is not None}
    difference = ranks.difference(lambda: {n: options[n] for n in options if n not in _OWN_OPTIONS})
    if len(folders) < 2 and not difference:
        return ranks
    warnings.warn(
        f"{difference or 'The ranks have different folders.'} So each trains a policy of its own. "
        "If you mean that, pass distributed=False.",
        stacklevel=3,
    )
    return Ranks(together=False)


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
