"""Learning the statistics of a chain from recorded data."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from pipeline.arrays import check_finite
from pipeline.arrays.values import as_array, as_numpy, as_tensor
from pipeline.engine.draws import draw_globally
from pipeline.engine.executor import Adapt
from pipeline.engine.modes import restoring_modes
from pipeline.engine.node import (
    Node,
    all_leaves,
    defined_hooks,
    is_fitted,
    moments_in,
    running_leaves,
    set_frozen,
)
from pipeline.engine.plan import Plan, Step
from pipeline.engine.recorded.actions import (
    Specs,
    Whose,
    env_rows,
    fits_actions,
    has_source,
    plan_that_encodes,
    with_policy_actions,
)
from pipeline.engine.recorded.batches import ROW, Batches, HoldsSteps, Recorded
from pipeline.engine.recorded.checks import check_has_reward
from pipeline.engine.recorded.episodes import has_next
from pipeline.engine.recorded.passes import each_frame_once, whole_episodes
from pipeline.engine.recorded.raw_or_not import check_is_not_from_its_env
from pipeline.engine.recorded.replay import Replay
from pipeline.engine.recorded.routes import Route
from pipeline.engine.recorded.specs import float_dtypes, in_dtypes, last_specs, plan_for
from pipeline.engine.stage import Stage
from pipeline.engine.work import Operation, Work
from pipeline.errors import MissingKeyError, NonFiniteError
from pipeline.keys import (
    ENV_ACTION,
    NEXT,
    REWARD,
    TIME,
    Frame,
    Key,
    flatten,
    nest,
)
from pipeline.specs.frame import chosen_actions

_UNCHANGED = "Rows are counted through all the data, and the statistics are unchanged."


def may_learn(node: Node) -> bool:
    """One that is frozen and empty would never have any statistics."""
    has_hook = is_fitted(node) or "learn" in defined_hooks(type(node))
    return has_hook and (not node.frozen or is_empty(node))


def is_empty(node: Node) -> bool:
    moments = moments_in(node)
    return moments is not None and not moments.learned_keys()


@restoring_modes
def fitted_copies(
    chain: Node,
    data: Recorded,
    specs: Specs,
    actions: Whose | None,
    pad: bool,
    chosen: Callable[[Node], bool] = may_learn,
) -> dict[Node, Node]:
    """Return for each of the ``chosen`` transforms a copy that has learned from ``data``."""
    batches = Batches(data)
    leaves, batch = flatten(batches.example), batches.example.shape
    if specs is None:
        check_is_not_from_its_env(chain, leaves, batch)
    last_specs(chain)  # In an env, that brings up to date what the copy is to remember.
    trial = chain.clone()
    pairs = zip(running_leaves(chain), running_leaves(trial))
    originals = {copy: leaf for (_, leaf), (_, copy) in pairs if chosen(leaf)}
    if not originals:
        return {}
    mappers = [leaf for leaf in originals if fits_actions(leaf)]
    if mappers and actions is None and ENV_ACTION not in leaves:
        # No policy has acted behind what has yet to be fitted, but "raw" is from another chain's.
        actions = "env" if any(map(is_empty, mappers)) and not has_source(leaves) else "policy"
    for _, leaf in all_leaves(trial):
        set_frozen(leaf, True)
    for leaf in originals:
        _forget(leaf)

    fit = _Fit(trial, list(originals), batches, specs, actions, pad or isinstance(data, HoldsSteps))
    copies = {}
    for index, (_, leaf) in enumerate(running_leaves(trial)):
        if leaf in originals and fit.has_inputs(index):
            copies[originals[leaf]] = fit.run(index)
    return copies


def _forget(copy: Node) -> None:
    if (moments := moments_in(copy)) is not None:
        moments.reset()
        moments.decay = 1.0
        if "decay" in vars(copy):
            vars(copy)["decay"] = 1.0


def _plan_to_fit(
    chain: Node,
    learners: list[Node],
    leaves: Frame,
    batch: torch.Size,
    specs: Specs,
    actions: Whose | None,
) -> tuple[Plan, bool]:
    """Return it, and whether it encodes the env's actions. It does if statistics depend on them."""
    needs_envs = any(map(fits_actions, learners))
    if has_next(leaves) and (NEXT, REWARD) not in leaves:  # Whatever needs it is refused later.
        device = next(x.device for x in leaves.values() if torch.is_tensor(x))
        leaves = leaves | {(NEXT, REWARD): torch.zeros((), device=device).expand(*batch, 1)}
    with contextlib.suppress(KeyError, ValueError):
        plan = plan_for(chain, leaves, len(batch), specs)
        last = max(i for i, (_, leaf) in enumerate(running_leaves(chain)) if leaf in learners)
        if not (needs_envs or plan.until(last + 1).reads_actions):
            return plan, False
    rows = env_rows(chain, leaves, batch, specs, actions)
    if needs_envs:
        _check_are_envs(rows)
    has_any = rows is not None or (actions is None and ENV_ACTION in leaves)
    if has_any and (encoding := plan_that_encodes(chain, leaves, len(batch), specs)):
        return encoding, True
    if needs_envs:
        raise MissingKeyError(f"The data has no action to fit. Its keys are {list(leaves)}.")
    return plan_for(chain, leaves, len(batch), specs), False


def _check_are_envs(rows: torch.Tensor | None) -> None:
    if rows is None or not rows.all():
        raise ValueError(
            "A fit changes what the policy's actions mean, so it needs the env's. If the data "
            'has those, pass actions="env". Otherwise, first map them with chain.inv(data).'
        )


class _Fit:
    """Passes over the data, one for each of the ``learners`` in a chain."""

    def __init__(
        self,
        chain: Node,
        learners: list[Node],
        batches: Batches,
        specs: Specs,
        actions: Whose | None,
        pad: bool,
    ) -> None:
        self._batches, self._pad, self._actions = batches, pad, actions
        self._needs_envs = any(map(fits_actions, learners))
        self._leaves, batch = flatten(batches.example), batches.example.shape
        self._dtypes = float_dtypes(chain, self._leaves, len(batch), specs)
        leaves = in_dtypes(self._leaves, self._dtypes)
        self._whole, self._encodes = _plan_to_fit(chain, learners, leaves, batch, specs, actions)

    def has_inputs(self, index: int) -> bool:
        """Data without rewards leaves alone a transform that learns from nothing else."""
        check_has_reward(self._whole.until(index + 1), self._leaves, in_order=True)
        reads_reward = REWARD in (self._whole.steps[index].keys.in_keys or ())
        return not reads_reward or (NEXT, REWARD) in self._leaves

    def run(self, index: int) -> Node:
        """Fit the transform of one step, and return it."""
        transform = self._whole.steps[index].transform
        if is_fitted(transform):
            transform.fit_statistics(lambda: self._samples(index))
            return transform
        set_frozen(transform, False)
        for _ in self._pass(self._whole.until(index + 1)):
            pass
        set_frozen(transform, True)
        return transform

    def _samples(self, index: int) -> Iterator[Frame]:
        """Run in the place of a step one that only notes what reaches it."""
        whole, step = self._whole, self._whole.steps[index]
        noted: defaultdict[Key, list[np.ndarray]] = defaultdict(list)

        def note(frame: Frame, keys: Iterable[Key]) -> None:
            for key in keys:
                check_finite(key, x := frame[key], step.before[key].ndim, _UNCHANGED)
                noted[key].append(as_numpy(x.float() if x.dtype == torch.bfloat16 else x))

        def note_entries(work: Work) -> None:
            note(work.frame, (k for k in step.keys.in_keys or () if k != REWARD or not work.first))

        def noting(stage: Stage) -> Stage:
            if stage.index == index:
                stage.outward = [Operation("noting samples", note_entries)]
            return stage

        idle = dataclasses.replace(step, hooks=frozenset(), after=step.before)
        plan = Plan(whole.chain, [*whole.steps[:index], idle], whole.before, step.before)
        for steps in self._pass(plan, noting):
            if len(steps[ROW]):
                with _naming_row(steps):
                    note(steps, step.keys.in_keys_inv or ())
            yield {key: np.concatenate(parts) for key, parts in noted.items()}
            noted.clear()

    def _pass(self, plan: Plan, adapt: Adapt | None = None) -> Iterator[Frame]:
        """Run the first steps of the whole plan on all the data, and yield each part after."""
        uses_actions = plan.reads_actions or bool(plan.steps[-1].keys.in_keys_inv)
        mappers = (plan if self._encodes else self._whole).steps if uses_actions else []
        cause = _first_to_need_order(plan) or next((x for x in mappers if x.remembers), None)
        replay, observed = Replay(plan, learns=True, adapt=adapt), plan.before.observation_keys

        def run(method: Callable[..., object], steps: Frame, *more: object) -> None:
            if len(steps[ROW]):
                with _naming_row(steps):
                    method(replay.inputs(self._tensors(steps)), steps[ROW].shape, *more)

        def prepared(steps: Frame) -> Frame:
            return self._with_actions_for(plan, steps) if uses_actions else steps

        if cause is None:
            for roots, steps in each_frame_once(self._batches, observed):
                run(replay.start, roots)
                run(replay.advance, steps := prepared(steps), replay.executor.no_states)
                yield steps
        else:
            for steps in whole_episodes(self._batches, observed, f"The {cause.name}", self._pad):
                run(replay.run, steps := prepared(steps), 0)
                yield steps

    def _with_actions_for(self, plan: Plan, steps: Frame) -> Frame:
        """Return the steps with the actions that the last step of ``plan`` receives."""
        whole, leaves = self._whole, self._tensors(steps)
        data = nest(leaves, steps[ROW].shape, names=[TIME])
        if not chosen_actions(whole.after) or not len(data):
            return steps
        rows = torch.full((len(data), 1), self._encodes)
        if self._encodes and self._actions is None:
            rows = leaves.get(ENV_ACTION, rows)
        if self._needs_envs:
            _check_are_envs(rows)
        if self._encodes and rows.all():
            leaves = with_policy_actions(plan, data, rows, pad=True)
        else:
            leaves = with_policy_actions(whole, data, rows, pad=True) if self._encodes else leaves
            route, level = Route(whole, draw_globally), Route(plan, draw_globally).top
            chosen = {key: leaves[key] for key in chosen_actions(whole.after)}
            leaves = leaves | route.passage(data, chosen, route.top).levels[level]
        return {key: as_array(x) for key, x in leaves.items()}

    def _tensors(self, steps: Frame) -> Frame:
        return in_dtypes({key: as_tensor(x) for key, x in steps.items()}, self._dtypes)


def _first_to_need_order(plan: Plan) -> Step | None:
    """Return a step for whose sake the last one has to be shown whole episodes."""
    last, needs = plan.steps[-1], plan.until(len(plan.steps) - 1).lookback()
    causes = (needs[key].cause for key in last.reads if key in needs)
    return last if "update" in last.hooks else next(filter(None, causes), None)


@contextlib.contextmanager
def _naming_row(steps: Frame) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        row = (int(steps[ROW][error.row[0]]),) if error.row else ()
        raise NonFiniteError(error.key, row, _UNCHANGED) from None
