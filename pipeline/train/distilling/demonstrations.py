"""A dataset as raw steps of a run's env."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from pipeline.arrays import check_finite
from pipeline.arrays.values import as_tensor, cat_frames
from pipeline.data import ReplayBuffer, from_columns, from_minari
from pipeline.data.datasets.tables import SUFFIXES, is_table_path
from pipeline.engine.recorded.batches import ROW, Batches, whole_episodes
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
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous

_MINARI_ID = re.compile(r"[\w./-]+-v\d+")


def as_dataset(source: Any) -> Batches | None:
    """Return None for what is no dataset, and so has to be another kind of teacher."""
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
    elif isinstance(source, Mapping) and not isinstance(source, TensorDictBase):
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
        edges: Where each episode begins, and where the last ends. Where the data has no order, each
            step counts as one.
    """

    steps: TensorDict
    edges: np.ndarray

    @classmethod
    def of(cls, data: Batches, specs: FrameSpecs) -> Demonstrations:
        """Raise if the data cannot be from an env with these specs."""
        leaves, is_ordered = flatten(data.example), TIME in data.example.names
        sources = _sources(leaves, data.example.ndim, specs)
        observed = [sources[key] for key in specs.observation_keys]
        blocks = data.blocks(observed, "cloning" if is_ordered else None, pad=True)
        given = cat_frames([*whole_episodes(blocks)] if is_ordered else [x.steps for x in blocks])
        given = {key: as_tensor(x).cpu() for key, x in given.items()}
        _check_has_env_actions(given)

        wanted = {key: (source, specs[key]) for key, source in sources.items()}
        if is_ordered and (NEXT, REWARD) in given:  # Otherwise, the chain is shown only roots.
            wanted |= {
                join(NEXT, k): (join(NEXT, sources[k]), specs[k]) for k in specs.observation_keys
            }
            wanted |= {
                (NEXT, k): ((NEXT, k), specs[k]) for k in (REWARD, *FLAGS) if (NEXT, k) in given
            }
        steps = {key: _as_in(spec, source, given) for key, (source, spec) in wanted.items()}
        for key in chosen_actions(specs):
            steps[key] = _as_action(specs[key].to("cpu"), key, steps[key], given[ROW])
        count = len(given[ROW])
        if not is_ordered:
            return cls(nest(steps, [count]), np.arange(count + 1))
        edges = np.append(np.flatnonzero(given[STEP_INDEX] == 0), count)
        index = np.arange(count) - np.repeat(edges[:-1], np.diff(edges))
        return cls(
            nest(steps | {STEP_INDEX: as_tensor(index[:, None])}, [count], names=[TIME]), edges
        )

    def lengths(self, episodes: np.ndarray) -> np.ndarray:
        return self.edges[episodes + 1] - self.edges[episodes]

    def steps_of(self, episodes: np.ndarray) -> TensorDict:
        lengths = self.lengths(episodes)
        offsets = self.edges[episodes] - (lengths.cumsum() - lengths)
        rows = as_tensor(np.arange(lengths.sum()) + np.repeat(offsets, lengths))
        leaves = {key: x[rows] for key, x in flatten(self.steps).items()}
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
    if not given[ENV_ACTION].all() if ENV_ACTION in given else CHAIN_ENDS in given:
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
    return spec.project(actions)
