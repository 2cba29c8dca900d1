"""The chains of an env before and after an edit, run on raw steps."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from pipeline.arrays import as_tensor
from pipeline.engine.draws import Draw, Generators
from pipeline.engine.plan import Plan, Step, resolve
from pipeline.engine.replay import Replay
from pipeline.envs import TransformedEnv
from pipeline.envs.batches.undo import Undo
from pipeline.envs.origin import have_equal_state
from pipeline.envs.transformed import chain_core_of
from pipeline.keys import DONE, TIME, VALID, flatten, nest
from pipeline.models.support import support_for
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.transforms import Compose, Transform
from pipeline.transforms.base import TransformNode, leaves_of


class Chains:
    """The chains of nested envs, given from the inside out, and what they are like now.

    Attributes:
        base_specs: Those of the env under all of them.
        old: A snapshot of them as one chain, without what only the networks need.
    """

    def __init__(self, layers: Sequence[TransformedEnv]) -> None:
        self._cores = [chain_core_of(layer) for layer in layers]
        self._prepared, self._base = self._cores[-1].prepare(), self._cores[0].base.prepare()
        self.base_specs = self._cores[0].base_specs()
        self.old = Compose(*map(snapshot, self._live()))
        self._copies = dict(zip(self._live_leaves(), leaves_of(self.old)))
        self._undo = Undo(self._cores)

    def _live(self) -> list[Compose]:
        return [chain for core in self._cores for chain in (core.chain, core.support)][:-1]

    def _live_leaves(self) -> list[Transform]:
        return [leaf for chain in self._live() for leaf in leaves_of(chain)]

    def new(self) -> Compose:
        """Return them as they are after the edit, on the live statistics."""
        return Compose(*(chain.shared_copy() for chain in self._live()))

    def new_specs(self) -> FrameSpecs:
        """Return the specs after the edit, whether or not the statistics fit them."""
        return without_statistics(self.new()).transform_specs(self.base_specs)

    def undo(self) -> None:
        self._undo.restore()
        self._cores[0].note_edit()

    def check_base(self) -> None:
        now = self._cores[0].base.prepare()
        if (now.layout.specs, now.lineage) != (self._base.layout.specs, self._base.lineage):
            raise ValueError(
                "The chains inside the batch have been edited. That changes the raw steps, so it "
                "cannot be refitted, and it has not been undone. Edit a chain around the batch."
            )

    def mean_the_same(self) -> bool:
        """Whether no edit can have changed a value, other than by a setting meant for schedules."""
        if not self._cores[-1].resolves():
            return False
        now, then = self._cores[-1].prepare(), self._prepared
        if (now.layout.specs, now.lineage) != (then.layout.specs, then.lineage):
            return False
        pairs = ((leaf, self._copies.get(leaf)) for leaf in self._live_leaves() if leaf.statistics)
        return all(old is not None and have_equal_state(leaf, old) for leaf, old in pairs)

    def warm_statistics(self, steps: TensorDict) -> None:
        """Learn from ``steps`` alone wherever statistics are new, or were made for other inputs."""
        seen_before = dict(zip(leaves_of(self.old), self._from_scratch(self.old, steps)))
        stale = []
        for leaf, seen in zip(self._live_leaves(), self._from_scratch(self.new(), steps)):
            earlier = seen_before[self._copies[leaf]] if leaf in self._copies else None
            stale.append(_learns(leaf) and not _still_fits(leaf, seen, earlier))
            if stale[-1]:
                leaf.reset_stats()
        if any(stale):
            self._learn(self.new(), stale, steps)

    def _from_scratch(self, chain: Compose, steps: TensorDict) -> list[Transform]:
        """Return copies of its transforms, which know what ``steps`` alone teach them."""
        chain = without_statistics(chain)
        leaves = leaves_of(chain)
        self._learn(chain, list(map(_learns, leaves)), steps)
        return leaves

    def _learn(self, chain: Compose, learners: list[bool], steps: TensorDict) -> None:
        for leaf, learns in zip(leaves_of(chain), learners):
            TransformNode(leaf).frozen = not learns
        plan = resolve(TransformNode(chain), self.base_specs).bind()
        if any(learners):
            _replayed(plan, steps, learns=True)

    def plan_of(self, chain: Compose, networks: Iterable[nn.Module] = ()) -> Plan:
        """Return a copy of ``chain`` as a deployed policy has it, ready for these networks."""
        support = support_for(chain.transform_specs(self.base_specs), networks).values()
        whole = Compose(chain.shared_copy(frozen=True).eval(), *support)
        return resolve(TransformNode(whole), self.base_specs).bind()


def snapshot(chain: Compose) -> Compose:
    """Return a clone that shares the parameters, which may be those of a large encoder."""
    return copy.deepcopy(chain, {id(each): each for each in chain.parameters()})


def without_statistics(chain: Compose) -> Compose:
    """Return a snapshot in which all that can still learn has learned nothing."""
    chain = snapshot(chain)
    for leaf in filter(_learns, leaves_of(chain)):
        leaf.reset_stats()
    return chain


def roots_from(plan: Plan, steps: TensorDict) -> TensorDict:
    """Return what the networks would have been given, as ``[rows, time]``."""
    written = _replayed(plan, steps, learns=False)
    roots = {k: as_tensor(written[k], plan.after[k].device) for k in plan.after.observation_keys}
    actions = chosen_actions(plan.after)
    roots |= {key: steps[key] for key in (*actions, DONE, VALID) if key in steps}
    return nest(roots, steps.shape, names=[None, TIME])


def longest_history(plans: Iterable[Plan]) -> int:
    needs = [need.steps for plan in plans for need in plan.lookback().values()]
    return int(max(steps for steps in (0, *needs) if steps < math.inf))


def _replayed(plan: Plan, steps: TensorDict, learns: bool) -> dict[Any, Any]:
    replay = Replay(plan, draw=_same_draws(plan), learns=learns)
    return replay.run(replay.inputs(flatten(steps)), tuple(steps.shape), axis=1)


def _same_draws(plan: Plan) -> Draw:
    """The nth random transform of a kind gets the same numbers in any chain."""
    kinds: Counter[str] = Counter()
    generators = {}
    for step in (step for step in plan.steps if step.binding.draws):
        kind = f"{type(step.node.transform).__name__} {step.binding.draws}"
        kinds[kind] += 1
        generators[step.node.transform] = Generators(kinds[kind], *kind.encode())

    def draw(step: Step, batch: Sequence[int]) -> torch.Tensor:
        return generators[step.node.transform].draw(step, batch)

    return draw


def _learns(leaf: Transform) -> bool:
    return leaf.statistics is not None and not leaf.frozen


def _still_fits(leaf: Transform, seen: Any, seen_before: Any) -> bool:
    """``seen`` and ``seen_before`` have the moments of its inputs after and before the edit."""
    own, now = (TransformNode(each).moments for each in (leaf, seen))
    assert own is not None and now is not None
    keys = now.learned_keys()
    if {k: own.shapes[k] for k in own.learned_keys()} != {k: now.shapes[k] for k in keys}:
        return False
    if seen_before is None or not _learns(seen_before):
        return True
    old, new = seen_before.statistics, seen.statistics
    return all(
        key in seen_before.in_keys
        and _are_alike(old.mean(key), old.var(key), new.mean(key), new.var(key))
        for key in keys
    )


def _are_alike(mean: Any, variance: Any, other_mean: Any, other_variance: Any) -> bool:
    if mean.shape != other_mean.shape:
        return False
    least, greatest = variance.minimum(other_variance) + 1e-12, variance.maximum(other_variance)
    return bool(((greatest <= 2 * least) & ((mean - other_mean).square() <= least / 4)).all())
