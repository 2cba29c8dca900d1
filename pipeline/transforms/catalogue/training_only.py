"""A transform that runs in training, and nowhere else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pipeline.engine.node import Node, Position
from pipeline.engine.ownership import adopt, note_edit, owners_of, release
from pipeline.engine.plan import resolve
from pipeline.interrupts import uninterrupted
from pipeline.keys import REWARD
from pipeline.specs import FrameSpecs
from pipeline.transforms.base import Transform
from pipeline.transforms.compose import ChainView, Group, Member, already_owned, as_transform


class TrainingOnly(Group):
    """Runs ``transform`` in training. Evaluation, ``load_policy`` and export leave it out.

    So does a chain after ``eval()``, until ``train()``. The transform may be a chain. It may not
    change the specs, other than the reward's bounds.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> from pipeline.transforms import RewardScaling
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), TrainingOnly(RewardScaling(0, 10)))
    >>> env.rollout(1)["next", "reward"].item()
    10.0
    >>> _ = env.transform.eval()
    >>> env.rollout(1)["next", "reward"].item()
    1.0
    """

    transform: Transform

    def __init__(self, transform: Member) -> None:
        super().__init__((), ())
        self._hold(as_transform(transform))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transform":
            self._hold(as_transform(value))
        else:
            super().__setattr__(name, value)

    @uninterrupted
    def _hold(self, member: Transform) -> None:
        if isinstance(member, ChainView) or owners_of(member) not in ([], [self]):
            raise already_owned(member)
        for old in self._members:
            release(old, self)
        adopt(member, self)
        self.add_module("transform", member)
        vars(self)["_members"] = (member,)
        note_edit(self)

    def train(self, mode: bool = True) -> TrainingOnly:
        if mode != self.training:
            note_edit(self)
        return super().train(mode)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = resolve(self.transform, specs).after
        for key in {**specs, **after}:
            if key != REWARD and specs.get(key) != after.get(key):
                raise ValueError(
                    f"Its transform changes {key!r} from {specs.get(key, 'absent')} to "
                    f"{after.get(key, 'absent')}, so the policy could not run without it."
                )
        return specs

    def leaves(self, running: bool) -> Iterator[tuple[Position, Node]]:
        yield (), self  # As a step of its own, it checks the specs and does nothing else.
        if self.training or not running:
            yield from super().leaves(running)
