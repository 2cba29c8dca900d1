"""Collecting a rollout into storage that is allocated once."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type

from pipeline.arrays.values import Array, any_true, as_array, as_numpy, as_tensor, empty
from pipeline.engine.modes import interacting, restoring_modes
from pipeline.envs import stepper
from pipeline.envs.core import Core
from pipeline.envs.input_checks import read_actions
from pipeline.envs.layout import Layout
from pipeline.envs.policies import Policy, collecting_with
from pipeline.envs.tensordicts import root_maker_for_policy
from pipeline.keys import DONE, FLAGS, NEXT, RAW, STEP_INDEX, TIME, Frame, Key, flatten, join, nest

_FIRST_CAPACITY = 256


@restoring_modes
def collect(
    core: Core,
    max_steps: int,
    policy: Policy,
    stop_at_end: bool,
    is_late: Callable[[], bool] | None = None,
) -> TensorDict:
    """Step a running env. The rows that end in the last step are left for the caller to reset.

    With ``is_late``, it stops sooner once that is true, and then has reset those rows.
    """
    stepper.reset_ended(core)
    layout = core.layout
    capacity = min(max_steps, _FIRST_CAPACITY) if stop_at_end else max_steps
    groups = (layout.root_specs, layout.action_keys, (), layout.marks, layout.next_keys, layout.raw)
    storage = [_Columns(layout.batch, capacity, list(keys)) for keys in groups]
    roots, chosen, others, marks, nexts, raws = storage
    make_root, own_names = layout.make_root, {*layout.root_specs, *layout.action_keys, NEXT}
    if layout.device is None and not layout.on_tensors:
        make_root = root_maker_for_policy(layout.root_specs, layout.batch, make_root)
    sampling = interacting(interaction_type() or InteractionType.RANDOM)
    with torch.no_grad(), sampling, collecting_with(policy, core) as policy:
        for t in range(max_steps):
            if t == capacity:
                capacity = min(2 * capacity, max_steps)
                for columns in storage:
                    columns.resize(t, capacity)
            episode = core.current()
            root = layout.as_root(episode.frame) if layout.fillers else episode.frame
            roots.write(t, root)
            data = _ask(policy, make_root(episode.frame))
            if core.episode is not episode or core.prepared is not episode.prepared:
                episode = core.current("finish its rollout")
                _check_same_specs(layout, episode.prepared.layout)
            entries = dict(data.items())
            actions = read_actions(data, episode.frame, layout, (), NEXT in entries)
            chosen.write(t, _cast(actions, layout) if layout.on_tensors else actions)
            if others.by_key or not own_names.issuperset(entries):
                others.write_checked(t, _policys_own(data, own_names))
            stepped = stepper.step(core, episode, actions, t + 1 < max_steps and not stop_at_end)
            nexts.write(t, stepped.following)
            if layout.marks:
                marks.write(t, {STEP_INDEX: core.simulation.clock.last_index()})
            if stepped.raw:
                raws.write(t, stepped.raw)
            if stop_at_end and any_true(as_numpy(layout.ended(stepped.following[DONE]))):
                break
            if is_late is not None and is_late():
                break
    core.simulation.raise_faults(wait=True)
    devices = {key: spec.device for key, spec in layout.transition_specs.items()}
    leaves = {}
    prefixes: list[Key] = [(), (), (), (), NEXT, RAW]
    for prefix, columns in zip(prefixes, storage):
        columns.resize(t + 1, t + 1)
        for key, column in columns.by_key.items():
            leaves[join(prefix, key)] = as_tensor(column, devices.get(join(prefix, key)))
    names = [None] * len(layout.batch) + [TIME]
    return nest(leaves, (*layout.batch, t + 1), layout.device, names)


def _ask(policy: Policy, root: TensorDict) -> TensorDictBase:
    data = policy(root)
    if data is None or data is root:
        return root
    if not isinstance(data, TensorDictBase):
        raise TypeError(
            f"The policy must set the action in the TensorDict and return that, but it returned "
            f"{type(data).__name__}. Wrap a plain network in tensordict.nn.TensorDictModule."
        )
    return data


def _policys_own(data: TensorDictBase, envs_own: set[Key]) -> Frame:
    """The env's own entries are recorded as the env gave them, whatever the policy did to them."""
    written, others = {}, {name: x for name, x in data.items() if name not in envs_own}
    for key, value in flatten(others).items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"A rollout holds tensors, but the policy wrote {key!r}={value!r}.")
        if key not in envs_own:
            written[key] = as_array(value)
    return written


def _cast(actions: Frame, layout: Layout) -> Frame:
    return {key: value.to(layout.specs[key].dtype) for key, value in actions.items()}


def _check_same_specs(before: Layout, after: Layout) -> None:
    change = before.difference(after)
    if before.on_tensors != after.on_tensors:
        raise ValueError("The env was compiled during a rollout. Compile it between rollouts.")
    if change:
        raise ValueError(
            f"The chain was edited during a rollout, and {change}. One rollout has one set of "
            "specs: edit between rollouts, and go on with auto_reset=False."
        )


class _Columns:
    """Arrays of shape ``[*batch, capacity, ...]`` by key. Unwritten steps take no memory."""

    def __init__(self, batch: torch.Size, capacity: int, keys: list[Key]) -> None:
        self.by_key: dict[Key, Array] = {}
        self._batch, self._capacity, self._keys = batch, capacity, keys
        self._before_time = (slice(None),) * len(batch)
        self._kinds: Mapping[Key, object] = {}
        self._skips_flags = False  # Host flags are written only on the steps that end an episode.
        self._unless_ended: list[tuple[Key, Array]] = []

    def write(self, t: int, frame: Frame) -> None:
        if t == 0:
            self._skips_flags = DONE in self._keys and isinstance(frame[DONE], np.ndarray)
            for key in self._keys:
                self._allocate(key, frame[key], frame[key].shape[len(self._batch) :])
            self._list_columns()
        index = (*self._before_time, t) if self._before_time else t
        goes_on = self._skips_flags and not any_true(frame[DONE])
        for key, column in self._unless_ended if goes_on else self.by_key.items():
            column[index] = frame[key]

    def write_checked(self, t: int, frame: Frame) -> None:
        """Write a policy's own entries, whose keys and shapes are known only from step 0."""
        kinds = {key: (value.shape, value.dtype) for key, value in frame.items()}
        if t == 0:
            self._kinds, self._keys = kinds, list(frame)
            for key, (shape, _) in kinds.items():
                if shape[: len(self._batch)] != self._batch:
                    raise ValueError(
                        f"The policy wrote {key!r} with shape {tuple(shape)}, which does not begin "
                        f"with the env's batch shape {tuple(self._batch)}."
                    )
        elif kinds != self._kinds:
            key = next(k for k in {**kinds, **self._kinds} if kinds.get(k) != self._kinds.get(k))
            raise ValueError(
                "The policy must write the same keys, shapes and dtypes at every step, but "
                f"{key!r} was {self._kinds.get(key, 'absent')} at step 0 and is "
                f"{kinds.get(key, 'absent')} at step {t}."
            )
        self.write(t, frame)

    def resize(self, filled: int, capacity: int) -> None:
        if capacity != self._capacity:
            self._capacity, kept = capacity, (*self._before_time, slice(filled))
            # One key at a time, so that the old and the new storage never both exist whole.
            self._unless_ended = []
            for key in self.by_key:
                old = self.by_key[key]
                self._allocate(key, old, old.shape[len(self._batch) + 1 :])
                self.by_key[key][kept] = old[kept]
            self._list_columns()

    def _allocate(self, key: Key, like: Array, shape: tuple[int, ...]) -> None:
        shape = (*self._batch, self._capacity, *shape)
        unset = self._skips_flags and key in FLAGS
        self.by_key[key] = np.zeros(shape, bool) if unset else empty(like, shape)

    def _list_columns(self) -> None:
        self._unless_ended = [item for item in self.by_key.items() if item[0] not in FLAGS]
