"""A dataset as raw steps of a run's env."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from pipeline.arrays import check_finite
from pipeline.arrays.values import as_tensor, cat_frames
from pipeline.data import ReplayBuffer, from_columns, from_minari
from pipeline.data.datasets.tables import SUFFIXES, is_table, is_table_path
from pipeline.engine.recorded.batches import ROW, Batches
from pipeline.engine.recorded.episodes import has_next
from pipeline.engine.recorded.passes import whole_episodes
from pipeline.engine.recorded.specs import inferred_specs
from pipeline.errors import NonFiniteError, import_extra
from pipeline.keys import (
    CHAIN_ENDS,
    ENV_ACTION,
    FLAGS,
    NEXT,
    RAW,
    REWARD,
    STEP_INDEX,
    TIME,
    Frame,
    Key,
    flatten,
    is_under,
    join,
    nest,
)
from pipeline.models.masks import find_masks
from pipeline.specs import FrameSpecs, OneHot, TensorSpec
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import choices_of, is_continuous
from pipeline.specs.spec import bounds_of
from pipeline.train.distilling.teachers import is_pair

_MINARI_ID = re.compile(r"[\w./-]+-v\d+")


def as_dataset(source: Any) -> Batches | None:
    """Return None for what is no dataset, and so has to be another kind of teacher."""
    if is_pair(source):
        return None
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        if is_table_path(path):
            return Batches(from_columns(path))
        if path.is_file() and path.suffix != ".safetensors":
            raise ValueError(
                f"{path} is no folder of a run, and no file with a suffix in {SUFFIXES}."
            )
        if path.exists() or not _MINARI_ID.fullmatch(path.as_posix()):
            return None
        source = _minari_dataset(path.as_posix())
    if hasattr(source, "iterate_episodes"):
        source = from_minari(source)
    elif not isinstance(source, TensorDictBase) and is_table(source):
        source = from_columns(source)
    is_data = isinstance(source, (Iterable, ReplayBuffer, TensorDictBase)) and not callable(source)
    return Batches(source) if is_data else None


def _minari_dataset(name: str) -> object:
    minari = import_extra("minari", "minari", f"There is no folder {name}. A Minari dataset")
    try:
        return minari.load_dataset(name)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a Minari dataset on this machine. To get a published "
            f"one, run: minari download {name}"
        ) from None


class Demonstrations(NamedTuple):
    """Episodes end to end, with the env's keys, shapes and dtypes, on the CPU.

    Attributes:
        steps: Each also has its ``ROW`` in the data.
        edges: Where each episode begins, and where the last ends. Where the data has no order, each
            step counts as one.
    """

    steps: TensorDict
    edges: np.ndarray

    @classmethod
    def of(cls, data: Batches, specs: FrameSpecs) -> Demonstrations:
        """Raise if the data cannot be from an env with these specs."""
        sources = _sources(flatten(data.example), data.example.ndim, specs)
        if data.is_ordered:
            observed = [sources[key] for key in specs.observation_keys]
            parts = list(whole_episodes(data, observed, "Cloning", pad=True))
        else:
            parts = [part.flat() for part in data.parts()]
        given = {key: as_tensor(x).cpu() for key, x in cat_frames(parts).items()}
        _check_has_env_actions(given)

        wanted = {key: (source, specs[key]) for key, source in sources.items()}
        if has_next(given):
            later = {key: sources[key] for key in specs.observation_keys}
            later |= {key: key for key in (REWARD, *FLAGS) if (NEXT, key) in given}
            wanted |= {join(NEXT, k): (join(NEXT, source), specs[k]) for k, source in later.items()}
        steps = {key: _as_in(spec, source, given) for key, (source, spec) in wanted.items()}
        steps[ROW] = given[ROW]
        for key in chosen_actions(specs):
            steps[key] = _as_action(specs[key].to("cpu"), key, steps[key], given[ROW])
        count = len(given[ROW])
        if not data.is_ordered:
            return cls(nest(steps, [count]), np.arange(count + 1))
        edges = np.append(np.flatnonzero(given[STEP_INDEX] == 0), count)
        index = np.arange(count) - np.repeat(edges[:-1], np.diff(edges))
        return cls(
            nest(steps | {STEP_INDEX: as_tensor(index[:, None])}, [count], names=[TIME]), edges
        )

    def lengths(self, episodes: np.ndarray) -> np.ndarray:
        return self.edges[episodes + 1] - self.edges[episodes]

    def steps_of(self, episodes: np.ndarray) -> TensorDict:
        """They have "next" only if a chain could make anything of it for the roots."""
        lengths = self.lengths(episodes)
        offsets = self.edges[episodes] - (lengths.cumsum() - lengths)
        rows = as_tensor(np.arange(lengths.sum()) + np.repeat(offsets, lengths))
        is_whole = STEP_INDEX in self.steps and (NEXT, REWARD) in self.steps
        steps = self.steps if is_whole else self.steps.exclude(NEXT)
        leaves = {key: x[rows] for key, x in flatten(steps).items()}
        return nest(leaves, rows.shape, names=self.steps.names)


def _sources(leaves: Frame, batch_dims: int, specs: FrameSpecs) -> dict[Key, Key]:
    """Return the data's key for each observation and action of the env's."""
    if any(is_under(key, RAW) for key in leaves):
        raise ValueError('These steps have been through a chain. Give their entry "raw".')
    sources = {key: key for key in (*specs.observation_keys, *chosen_actions(specs))}
    observed = inferred_specs(leaves, batch_dims, None).observation_keys
    if len(observed) == len(specs.observation_keys) == 1:
        sources[specs.observation_keys[0]] = observed[0]
    if absent := [key for key in sources.values() if key not in leaves]:
        raise ValueError(f"The env has {absent[0]!r}, which the data lacks. It has {list(leaves)}.")
    return sources


def _check_has_env_actions(given: Frame) -> None:
    are_envs = given[ENV_ACTION].all() if ENV_ACTION in given else CHAIN_ENDS not in given
    if not are_envs:
        raise ValueError(
            "Cloning needs the env's actions, and these are those of a policy behind a chain. Give "
            "chain.inv(data), with that chain."
        )


def _as_in(spec: TensorSpec, key: Key, given: Frame) -> Tensor:
    x = given[key]
    if [n for n in x.shape[1:] if n != 1] != [n for n in spec.shape if n != 1]:
        raise ValueError(
            f"The data has {key!r} in shape {tuple(x.shape[1:])}, and the env in "
            f"{tuple(spec.shape)}."
        )
    typed = x.reshape(len(x), *spec.shape).to(spec.dtype)
    if not spec.dtype.is_floating_point and not typed.reshape(x.shape).to(x.dtype).equal(x):
        raise ValueError(
            f"The data has values for {key!r} that the env's {spec.dtype} cannot hold."
        )
    return typed


def _as_action(spec: TensorSpec, key: Key, actions: Tensor, rows: Tensor) -> Tensor:
    """An env clips a continuous action, which may have been recorded before that."""
    if not is_continuous(spec):
        if not spec.is_in(actions):
            raise ValueError(f"The data has values for {key!r} that are not in {spec}.")
        return actions
    try:
        check_finite(key, actions, spec.ndim, "Drop that episode from the data.")
    except NonFiniteError as error:
        raise NonFiniteError(key, (int(rows[error.row[0]]),), error.advice) from None
    clamped = spec.project(actions)
    if (bounds := bounds_of(spec)) is not None:
        is_far = ((actions - clamped).abs() > bounds[1] - bounds[0]).reshape(len(rows), -1).any(1)
        if 2 * is_far.sum() > len(rows):
            raise ValueError(
                f"Most values of {key!r} lie far outside {spec}, as in row {rows[is_far][0]}. "
                "Give them in the env's units."
            )
    return clamped


def check_are_allowed(steps: TensorDict, specs: FrameSpecs) -> None:
    """Raise if a mask forbids the action of its step, which so could never be learned."""
    for key, mask in find_masks(specs).items():
        spec, actions = specs[key], steps[key]
        lowest = choices_of(spec)[0].to(actions.device)
        choices = actions.byte().argmax(-1) if isinstance(spec, OneHot) else actions.long() - lowest
        columns = mask.format.as_columns(choices.long())[..., None]
        allowed = mask.format.table(mask.read(steps)).gather(-1, columns).flatten(1).all(1)
        if not allowed.all():
            raise ValueError(
                f"In row {steps[ROW][~allowed].min()} of the data, {mask.key!r} forbids the "
                f"{key!r} that was taken. Drop that episode, or mend the mask."
            )
