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
    env_of,
    is_fitted,
    moments_in,
    running_leaves,
    set_frozen,
)
from pipeline.engine.plan import Plan, Step
from pipeline.engine.recorded.actions import (
    Specs,
    Whose,
    as_policys,
    env_rows,
    plan_that_encodes,
)
from pipeline.engine.recorded.batches import (
    ROW,
    Batches,
    HoldsSteps,
    Recorded,
    each_frame_once,
    whole_episodes,
)
from pipeline.engine.recorded.raw_or_not import check_is_not_from_its_env
from pipeline.engine.recorded.replay import Replay
from pipeline.engine.recorded.routes import Route
from pipeline.engine.recorded.specs import last_specs, plan_for
from pipeline.engine.stage import Stage
from pipeline.engine.work import Operation, Work
from pipeline.errors import MissingKeyError, NonFiniteError
from pipeline.keys import (
    CHAIN_ENDS,
    ENV_ACTION,
    NEXT,
    REWARD,
    TIME,
    Frame,
    Key,
    flatten,
    nest,
    time_dim,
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
    maps_actions = [x for x in originals if is_fitted(x) and x.declared_keys.in_keys_inv]
    if maps_actions and actions is None and ENV_ACTION not in leaves:
        # No policy has acted behind what has yet to be fitted, but one may have before an edit.
        is_from_its_env = CHAIN_ENDS in leaves and env_of(chain) is not None
        actions = "env" if any(map(is_empty, maps_actions)) and not is_from_its_env else None
    for _, leaf in all_leaves(trial):
        set_frozen(leaf, True)
    for leaf in originals:
        _forget(leaf)

    fit = _Fit(batches, pad or isinstance(data, HoldsSteps), actions)
    plan, copies = fit.plan_for(trial, specs, list(originals), bool(maps_actions)), {}
    for index, ((_, leaf), step) in enumerate(zip(running_leaves(trial), plan.steps)):
        if leaf in originals and fit.has_inputs(step):
            fit.run(plan, index)
            copies[originals[leaf]] = step.transform
    return copies


def _forget(copy: Node) -> None:
    if (moments := moments_in(copy)) is not None:
        moments.reset()
        moments.decay = 1.0
        if "decay" in vars(copy):
            vars(copy)["decay"] = 1.0


class _Fit:
    """Passes over the data, one for each transform that learns."""

    def __init__(self, batches: Batches, pad: bool, actions: Whose | None) -> None:
        self._batches, self._pad, self._actions = batches, pad, actions
        self._leaves = flatten(batches.example)
        self._encodes = self._fits_actions = False

    def plan_for(self, chain: Node, specs: Specs, learners: list[Node], fits_actions: bool) -> Plan:
        """The env's actions are encoded only if some statistics depend on them."""
        leaves, batch = self._leaves, self._batches.example.shape
        self._fits_actions = fits_actions
        with contextlib.suppress(KeyError, ValueError):
            plan = plan_for(chain, leaves, len(batch), specs)
            last = max(i for i, (_, leaf) in enumerate(running_leaves(chain)) if leaf in learners)
            if not (fits_actions or plan.until(last + 1).reads_actions):
                return plan
        rows = env_rows(chain, leaves, batch, specs, self._actions)
        self._check_are_envs(rows)
        has_any = rows is not None or (self._actions is None and ENV_ACTION in leaves)
        encoding = plan_that_encodes(chain, leaves, len(batch), specs) if has_any else None
        if encoding is None and fits_actions:
            raise MissingKeyError(f"The data has no action to fit. Its keys are {list(leaves)}.")
        self._encodes = encoding is not None
        return encoding or plan_for(chain, leaves, len(batch), specs)

    def _check_are_envs(self, rows: torch.Tensor | None) -> None:
        if self._fits_actions and (rows is None or not rows.all()):
            raise ValueError(
                "A fit changes what the policy's actions mean, so it needs the env's. If the data "
                'has those, pass actions="env". Otherwise, first map them with chain.inv(data).'
            )

    def has_inputs(self, step: Step) -> bool:
        """Data without rewards leaves alone a transform that learns from nothing else."""
        if REWARD not in (step.keys.in_keys or ()) or (NEXT, REWARD) in self._leaves:
            return True
        if len(step.measured) > 1 or REWARD in self._leaves:
            raise MissingKeyError(
                f"The {step.name} learns from the reward in {(NEXT, REWARD)}, but the data's keys "
                f"are {list(self._leaves)}."
            )
        return False

    def run(self, whole: Plan, index: int) -> None:
        transform = whole.steps[index].transform
        if is_fitted(transform):
            transform.fit_statistics(lambda: self._samples(whole, index))
            return
        set_frozen(transform, False)
        for _ in self._pass(whole, whole.until(index + 1)):
            pass
        set_frozen(transform, True)

    def _samples(self, whole: Plan, index: int) -> Iterator[Frame]:
        """Run in the place of a step one that only notes what reaches it."""
        step = whole.steps[index]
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
        for steps in self._pass(whole, plan, noting):
            with _naming_row(steps):
                note(steps, step.keys.in_keys_inv or ())
            yield {key: np.concatenate(parts) for key, parts in noted.items()}
            noted.clear()

    def _pass(self, whole: Plan, plan: Plan, adapt: Adapt | None = None) -> Iterator[Frame]:
        """Run the first steps of the ``whole`` plan on all the data, and yield each block after."""
        uses_actions = plan.reads_actions or bool(plan.steps[-1].keys.in_keys_inv)
        mappers = (plan if self._encodes else whole).steps if uses_actions else []
        cause = _first_to_need_order(plan) or next((x for x in mappers if x.remembers), None)
        replay, observed = Replay(plan, learns=True, adapt=adapt), plan.before.observation_keys

        def run(method: Callable[..., object], steps: Frame, *more: object) -> None:
            if len(steps[ROW]):
                with _naming_row(steps):
                    method(replay.inputs(_tensors(steps)), steps[ROW].shape, *more)

        def prepared(steps: Frame) -> Frame:
            return self._with_actions_for(whole, plan, steps) if uses_actions else steps

        if cause is None:
            for block in self._batches.blocks(observed, None, self._pad):
                steps = prepared(block.steps)
                roots, following = each_frame_once(steps, block.firsts, observed)
                run(replay.start, roots)
                run(replay.advance, following, replay.executor.no_states)
                yield steps
        else:
            time_dim(self._batches.example, f"The {cause.name}")
            for steps in whole_episodes(self._batches.blocks(observed, cause.name, self._pad)):
                run(replay.run, steps := prepared(steps), 0)
                yield steps

    def _with_actions_for(self, whole: Plan, plan: Plan, steps: Frame) -> Frame:
        """Return the steps with the actions that the last step of ``plan`` receives."""
        data = nest(leaves := _tensors(steps), steps[ROW].shape, names=[TIME])
        if not chosen_actions(whole.after) or not len(data):
            return steps
        rows = torch.full((len(data), 1), self._encodes)
        if self._encodes and self._actions is None:
            rows = leaves.get(ENV_ACTION, rows)
        self._check_are_envs(rows)
        if self._encodes and rows.all():
            leaves = as_policys(plan, data, rows, pad=True)
        else:
            leaves = as_policys(whole, data, rows, pad=True) if self._encodes else leaves
            route, level = Route(whole, draw_globally), Route(plan, draw_globally).top
            chosen = {key: leaves[key] for key in chosen_actions(whole.after)}
            leaves = leaves | route.passage(data, chosen, route.top).levels[level]
        return {key: as_array(x) for key, x in leaves.items()}


def _first_to_need_order(plan: Plan) -> Step | None:
    """Return a step for whose sake the last one has to be shown whole episodes."""
    last, needs = plan.steps[-1], plan.until(len(plan.steps) - 1).lookback()
    causes = (needs[key].cause for key in last.reads if key in needs)
    return last if "update" in last.hooks else next(filter(None, causes), None)


def _tensors(steps: Frame) -> Frame:
    return {key: as_tensor(x) for key, x in steps.items()}


@contextlib.contextmanager
def _naming_row(steps: Frame) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        row = (int(steps[ROW][error.row[0]]),) if error.row else ()
        raise NonFiniteError(error.key, row, _UNCHANGED) from None
