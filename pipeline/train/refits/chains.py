"""The chains of an env before and after an edit, run on raw steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeGuard

from tensordict import TensorDict
from torch import Tensor, nn

from pipeline.engine.draws import draw_as_deployed
from pipeline.engine.node import Node, is_fitted, moments_in, set_frozen
from pipeline.engine.plan import Plan, resolve
from pipeline.engine.recorded.fitting import fitted_copies, is_empty, may_learn
from pipeline.engine.recorded.routes import Route
from pipeline.envs import TransformedEnv
from pipeline.envs.batches.undo import Undo, tensors_of
from pipeline.envs.chain_core import PreparedChain
from pipeline.envs.core import Prepared
from pipeline.envs.origin import have_equal_state
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.keys import REWARD, TIME, flatten, nest
from pipeline.models.support import support_for
from pipeline.pickles import is_built_in
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.train.refits.inner_chains import InnerChains, Row
from pipeline.train.refits.replays import replayed
from pipeline.transforms import Compose, Transform
from pipeline.transforms.base import leaves_of, take_statistics


class Chains:
    """The chains of an env as they are now, to compare with later or to go back to.

    Args:
        skipped: How many chains around the simulators or their batch lie under the raw steps.

    Attributes:
        base_specs: Those of the raw steps.
        old: A copy of them as one chain, without what only the networks need.
        inner: The chains inside the batch. They count once ``reach_inside`` has been called.
    """

    def __init__(self, env: TransformedEnv, skipped: int = 0) -> None:
        bare, layers = layers_of(env)
        every = [chain_core_of(layer) for layer in layers]
        self._cores, self._inside = every[skipped:], list[Compose]()
        self._prepared = [core.prepare() for core in self._cores]
        self._base = self._cores[0].base.prepare()
        self.base_specs = self._cores[0].base_specs()
        self.old = Compose(*map(_copied, self._live()))
        self._copies = dict(zip(self._live_leaves(), leaves_of(self.old)))
        self.inner, self._undo, self._innermost = InnerChains(bare), Undo(every), every[0]
        self._is_undone = False

    @property
    def specs_before_edit(self) -> FrameSpecs:
        return self._prepared[-1].layout.specs

    def reach_inside(self, new: Row, specs: FrameSpecs) -> None:
        """Take the raw steps to come from under the inner chains. One row stands for all."""
        self.old[:0] = [chain.clone() for chain in self.inner.old[0]]
        self._inside, self.base_specs = list(new), specs

    def _live(self) -> list[Compose]:
        around = [chain for core in self._cores for chain in (core.chain, core.support)]
        return [*self._inside, *around[:-1]]

    def _live_leaves(self) -> list[Transform]:
        return [leaf for chain in self._live() for leaf in leaves_of(chain)]

    def new(self) -> Compose:
        """Return them as they are after the edit, on the live statistics."""
        return Compose(*(chain.shared_copy() for chain in self._live()))

    def undo(self) -> None:
        if not self._is_undone:
            self._is_undone = True
            self.inner.undo()
            self._undo.restore()
            self._innermost.note_edit()

    def base_is_edited(self) -> bool:
        """Whether the raw steps have become others."""
        base = self._cores[0].base
        if not (self.inner.mean_the_same() and base.resolves()):
            return True
        return _meaning(base.prepare()) != _meaning(self._base)

    def have_other_tensors(self) -> bool:
        """Whether something has written into a parameter or a buffer, which tells no env."""
        return self.inner.have_changed() or not all(
            _have_equal_tensors(leaf, old) for leaf, old in self._copies.items()
        )

    def have_same_settings(self) -> bool:
        """Whether the same transforms make observations and actions, whatever their state is.

        A setting that is meant for schedules may have another value.
        """
        if not self._cores[-1].resolves():
            return False
        now, then = [core.prepare() for core in self._cores], self._prepared
        return _meaning(now[-1]) == _meaning(then[-1]) and _action_maps(now) == _action_maps(then)

    def mean_the_same(self) -> bool:
        """Whether those transforms also have the state that they had."""
        if not self.have_same_settings():
            return False
        last = self._prepared[-1]
        entries = (
            x for key in last.layout.specs.observation_keys for x in last.provenance.get(key, ())
        )
        used = {each[0] for each in (*filter(_is_step, entries), *_action_maps(self._prepared))}
        return all(_is_unchanged(x, old) for x, old in self._copies.items() if x in used)

    def have_other_rewards(self) -> bool:
        """Given that they mean the same, say whether they have been edited at all."""
        return self._cores[-1].prepare().provenance != self._prepared[-1].provenance

    def keep_reward(self) -> bool:
        """Whether the same transforms make it, so that the old critic's values still hold."""
        now, then = self._cores[-1].prepare(), self._prepared[-1]
        return now.provenance.get(REWARD) == then.provenance.get(REWARD)

    def fit_ranges(self, old: Plan, steps: TensorDict) -> None:
        """Fit new statistics that no live step changes, on steps that were taken behind ``old``."""
        if any(is_fitted(leaf) and is_empty(leaf) for leaf in self._live_leaves()):
            route, taken = Route(old, draw_as_deployed), chosen_actions(old.after)
            sent = route.passage(steps, flatten(steps.select(*taken)), route.top).levels[0]
            data = nest(flatten(steps.exclude(*taken)) | sent, steps.shape, names=[None, TIME])
            take_statistics(fitted_copies(self.new(), data, self.base_specs, "env", True, _is_new))

    def warm_statistics(self, old_steps: TensorDict, steps: TensorDict) -> None:
        """Learn from ``steps`` alone wherever statistics are new, or were made for other inputs.

        Args:
            old_steps: The same, with the actions that the old chain takes.
        """
        leaves = self._live_leaves()
        if all(leaf.statistics is None for leaf in leaves):
            return
        seen_before = dict(zip(leaves_of(self.old), self._from_scratch(self.old, old_steps)))
        stale = []
        for leaf, seen in zip(leaves, self._from_scratch(self.new(), steps)):
            earlier = self._predecessor(leaf)
            if _learns(leaf):
                stale.append(not _still_fits(leaf, seen, earlier and seen_before[earlier]))
            else:  # One that comes frozen and empty would never learn anything.
                stale.append(earlier is None and is_empty(leaf))
            if stale[-1]:
                leaf.reset_stats()
        if any(stale):
            self._learn(self.new(), stale, steps)

    def _predecessor(self, leaf: Transform) -> Any:
        """Return its copy in the old chain, or the transform whose statistics it has taken over."""
        if leaf in self._copies or leaf.statistics is None or is_empty(leaf):
            return self._copies.get(leaf)
        return next((old for old in leaves_of(self.old) if have_equal_state(leaf, old)), None)

    def _from_scratch(self, chain: Compose, steps: TensorDict) -> list[Transform]:
        """Return copies of its transforms, which know what ``steps`` alone teach them."""
        chain = without_statistics(chain)
        leaves = leaves_of(chain)
        self._learn(chain, list(map(_learns, leaves)), steps)
        return leaves

    def _learn(self, chain: Compose, learners: list[bool], steps: TensorDict) -> None:
        for leaf, learns in zip(leaves_of(chain), learners):
            set_frozen(leaf, not learns)
        plan = resolve(chain, self.base_specs).bind()
        if any(learners):
            replayed(plan, steps, learns=True)

    def plan_of(self, chain: Compose, networks: Iterable[nn.Module] = ()) -> Plan:
        """Return a copy of ``chain`` as a deployed policy has it, ready for these networks."""
        support = support_for(chain.transform_specs(self.base_specs), networks).values()
        whole = Compose(chain.shared_copy(frozen=True).eval(), *support)
        return resolve(whole, self.base_specs).bind()


def _copied(chain: Compose) -> Compose:
    try:
        return chain.clone()
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            f"A refit needs a copy of the chain from before an edit, but it cannot be copied: "
            f"{error}. Pass refit=False to train without that."
        ) from error


def _meaning(prepared: Prepared) -> object:
    """Return what is equal for as long as no edit has touched the observations or the actions."""
    specs = prepared.layout.specs
    keys = [*specs.observation_keys, *chosen_actions(specs)]
    return {key: (specs[key], prepared.provenance.get(key)) for key in keys}


def _action_maps(layers: Iterable[PreparedChain]) -> list[tuple[nn.Module, int]]:
    steps = (step for each in layers for step in each.plan.steps if "inverse" in step.hooks)
    return [(step.transform, step.revisions.meaning) for step in steps]


def _is_step(entry: object) -> TypeGuard[tuple[Transform, object]]:
    """A provenance has a transform with its revision for each step, and other marks for a batch."""
    return isinstance(entry, tuple) and isinstance(entry[0], Transform)


def _is_unchanged(leaf: Transform, old: Transform) -> bool:
    """A built-in's revision tells of a write into a setting, and a user's class has no such."""
    has_same_settings = is_built_in(type(leaf)) or _have_equal_tensors(leaf, old)
    return has_same_settings and have_equal_state(leaf, old)


def _have_equal_tensors(one: Transform, other: Transform) -> bool:
    ours, theirs = tensors_of(one), tensors_of(other)
    return len(ours) == len(theirs) and all(x.equal(y.to(x.device)) for x, y in zip(ours, theirs))


def without_statistics(chain: Compose) -> Compose:
    """Return a copy in which all that can still learn has learned nothing."""
    chain = chain.clone()
    for leaf in filter(_learns, leaves_of(chain)):
        leaf.reset_stats()
    return chain


def _learns(leaf: Transform) -> bool:
    return leaf.statistics is not None and not (leaf.frozen or is_fitted(leaf))


def _is_new(leaf: Node) -> bool:
    return may_learn(leaf) and is_empty(leaf)


def _still_fits(leaf: Transform, seen: Any, seen_before: Any) -> bool:
    """``seen`` and ``seen_before`` have the moments of its inputs after and before the edit."""
    own, now = moments_in(leaf), moments_in(seen)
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


def _are_alike(mean: Tensor, variance: Tensor, other_mean: Tensor, other_variance: Tensor) -> bool:
    if mean.shape != other_mean.shape:
        return False
    least, greatest = variance.minimum(other_variance) + 1e-12, variance.maximum(other_variance)
    return bool(((greatest <= 2 * least) & ((mean - other_mean).square() <= least / 4)).all())
