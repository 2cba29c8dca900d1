"""A rollout with the policy in the workers.

Workers report in parts of at most a second. So one that hangs is noticed as soon as in a step, and
one that is lost takes only its last part with it.
"""

from __future__ import annotations

import numpy as np
import torch
from tensordict.nn.probabilistic import interaction_type

from pipeline.arrays.values import take
from pipeline.envs.batches import blocks
from pipeline.envs.batches.pool import Pool
from pipeline.envs.batches.worker import RolloutPart
from pipeline.keys import DONE, Frame

_PART_SECONDS = 1.0


def collect_in_workers(
    pool: Pool, steps: int, policy: bytes, seeds: list[int], frame: Frame, raw_root: Frame
) -> Frame:
    """Return the leaves of a rollout, and write where the envs then stand into the two frames."""
    time_axis = frame[DONE].ndim - 1
    parts: list[list[Frame]] = [[] for _ in pool.slots]
    left = dict.fromkeys(range(len(pool.slots)), steps)
    longest = min(_PART_SECONDS, pool.timeout / 2)
    seconds = dict.fromkeys(left, longest)

    def share(worker: int) -> tuple[Frame, Frame]:
        rows = (pool.slots[worker].rows,)
        return take(frame, rows), take(raw_root, rows)

    def receive(replies: dict[int, RolloutPart]) -> None:
        for worker, part in replies.items():
            parts[worker].append(part.leaves)
            left[worker] -= part.steps
            for ours, theirs in zip(share(worker), (part.frame, part.raw_root)):
                blocks.write(ours, theirs)

    def start(worker: int) -> tuple[bytes, int, object]:
        return policy, seeds[worker] + steps - left[worker], interaction_type()

    pool.ask("start_rollout", {worker: start(worker) for worker in left})
    while any(left.values()):
        for worker in [worker for worker in pool.replaced if left[worker]]:
            pool.ask("start_rollout", {worker: start(worker)}, recover=False)
            receive(pool.ask("end_lost_episodes", {worker: share(worker)}, recover=False))
            pool.replaced.remove(worker)
            seconds[worker] = 0  # It may be lost again, so it now reports every step.
        requests = {worker: (count, seconds[worker]) for worker, count in left.items() if count}
        receive(pool.ask("rollout_part", requests, pool.timeout + longest, repeat=False))
    pool.ask_all("end_rollout")
    return _joined(parts, time_axis)


def _joined(parts: list[list[Frame]], time_axis: int) -> Frame:
    first, *others = (part for each in parts for part in each)
    if odd := [key for other in others for key in other.keys() ^ first.keys()]:
        raise ValueError(
            f"The policy must write the same keys at every step, but not all have {odd[0]!r}."
        )
    leaves: Frame = {}
    for key in list(first):
        shares = [np.concatenate([part.pop(key) for part in each], time_axis) for each in parts]
        leaves[key] = torch.from_numpy(np.concatenate(shares))
    return leaves
