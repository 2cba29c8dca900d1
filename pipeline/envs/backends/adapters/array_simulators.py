"""Adapters for vector envs of NumPy arrays: Gymnasium's own, ALE's and EnvPool's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from pipeline.envs.backends.adapters.protocol import (
    Adapter,
    Reset,
    Seed,
    Value,
    as_mode,
    split_mask,
)
from pipeline.envs.backends.attributes import ByRow, Simulator, is_from, one_each, reach
from pipeline.envs.backends.mask_method import METHOD, method_of
from pipeline.envs.backends.same_step import copying_ends, reset_overwrites
from pipeline.envs.infos import Info
from pipeline.envs.source import Options
from pipeline.keys import Frame

USE_TENSOR_ENV = "GymWrapper passes NumPy arrays. Wrap a batched tensor simulator in TensorEnv."
_ADD_INFO, _NUMBERS = "_add_info", (int, float, np.number, np.ndarray)


class ArrayAdapter(Adapter):
    """Any Gymnasium ``VectorEnv``."""

    _gives_tensors = False
    _honours_mask = False

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        # A wrapper may keep state of its own that a partial reset would spoil. Without autoreset,
        # though, partial resets are the only way to go on.
        is_bare = simulator is simulator.unwrapped
        self.resets_rows = self._honours_mask and (is_bare or self.mode is AutoresetMode.DISABLED)

    def _declared_mode(self) -> object:
        # ALE keeps the mode in metadata that all its instances share, so the attribute comes first.
        return getattr(self.simulator.unwrapped, "autoreset_mode", None) or super()._declared_mode()

    def step(self, action: Value) -> tuple[Value, ...]:
        try:
            return self.simulator.step(action)
        except (AttributeError, TypeError) as error:
            if self._gives_tensors:
                raise TypeError(f"The env failed on NumPy actions. {USE_TENSOR_ENV}") from error
            raise

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        observation, info = super().reset(seed=seed, options=options)
        leaf = observation
        while isinstance(leaf, (Mapping, tuple)) and len(leaf):
            leaf = next(iter(leaf.values() if isinstance(leaf, Mapping) else leaf))
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            raise TypeError(f"The env gives tensors on {leaf.device}. {USE_TENSOR_ENV}")
        if isinstance(leaf, torch.Tensor) and not self._gives_tensors:
            self._gives_tensors = True
            warnings.warn(f"The env gives tensors. {USE_TENSOR_ENV}", stacklevel=2)
        return observation, info

    def can_be_made_to_reset_rows(self) -> bool:
        return False

    def check_gives_last_info(self) -> None:
        """Raise if an episode's last step comes without its info."""

    def check_last_frames(self, last: Frame, first: Frame, with_info: bool) -> None:
        """In ``SAME_STEP`` mode, raise if resets overwrite the last frames of episodes."""

    def mask_of(self, row: int) -> object:
        """Return ``action_masks()`` of one row, where the vector env has no such method."""
        raise NotImplementedError


class _OfSingleEnvs(ArrayAdapter):
    rows_are_envs = _honours_mask = True

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        is_certain = type(simulator) in (SyncVectorEnv, AsyncVectorEnv)
        if is_certain and self.mode is not as_mode(own := self._declared_mode()):
            raise ValueError(
                f"autoreset_mode is {mode!r}, but the {type(simulator).__name__} was made with "
                f"{own}. Leave it out."
            )
        vars(simulator.unwrapped)[_ADD_INFO] = functools.partial(_add_info, simulator.unwrapped)


def _add_info(env: Simulator, batched: Info, of_row: Info, row: int) -> Info:
    """Gymnasium takes an entry's dtype from the first row, so a 0 there cuts a later 0.75 to 0."""
    for name, value in of_row.items():
        column = batched.get(name)
        if isinstance(column, np.ndarray) and column.dtype.kind in "biu":
            dtype = np.asarray(value).dtype if isinstance(value, _NUMBERS) else column.dtype
            batched[name] = column.astype(np.promote_types(column.dtype, dtype), copy=False)
    return getattr(type(env), _ADD_INFO)(env, batched, of_row, row)


class _Sync(_OfSingleEnvs):
    def step(self, action: Value) -> tuple[Value, ...]:
        if self.mode is not AutoresetMode.SAME_STEP:
            return super().step(action)
        with copying_ends(self.simulator.unwrapped):
            return super().step(action)

    def mask_of(self, row: int) -> object:
        return method_of(self.simulator.unwrapped.envs[row])()

    def reach(self, verb: str, name: str, argument: object) -> object:
        pairs = zip(self.simulator.unwrapped.envs, one_each(verb, argument, self.num_envs))
        return [reach(env, verb, name, each) for env, each in pairs]


class _Async(_OfSingleEnvs):
    _keeps_last_frames = False  # Whether a trial has shown that no reset overwrites them.

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        self._ended = np.zeros(self.num_envs, bool)

    def step(self, action: Value) -> tuple[Value, ...]:
        results = super().step(action)
        if len(results) == 5:
            self._ended = np.ravel(np.logical_or(results[2], results[3]))
        return results

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        inner, mask = self.simulator.unwrapped, split_mask(options)[0]
        owed = self._ended if mask is None else self._ended & mask
        # Without shared memory, a worker whose episode has ended resets at its next step even if
        # it has been reset meanwhile. So it gets that step first.
        if self.mode is AutoresetMode.NEXT_STEP and not inner.shared_memory:
            for row in owed.nonzero()[0].tolist():
                self._ask(row, "step", inner.single_action_space.sample())
        self._ended = self._ended & ~owed
        return super().reset(seed=seed, options=options)

    def check_last_frames(self, last: Frame, first: Frame, with_info: bool) -> None:
        """No copy can be made in its workers, so look into what seems lost."""
        pairs = (pair for key in last for pair in zip(last[key], first[key]))
        if self._keeps_last_frames or not any(np.array_equal(*pair) for pair in pairs):
            return
        if reset_overwrites(self.simulator.unwrapped.env_fns[0], with_info):
            raise ValueError(
                "The simulator's reset overwrites the results of its last step, and in "
                "SAME_STEP mode an AsyncVectorEnv keeps no copy of them. Make it with "
                "autoreset_mode=AutoresetMode.NEXT_STEP."
            )
        self._keeps_last_frames = True

    def mask_of(self, row: int) -> object:
        return self._ask(row, "_call", (METHOD, (), {}))

    def _ask(self, row: int, command: str, argument: object) -> object:
        """Its own methods would ask all rows."""
        inner = self.simulator.unwrapped
        inner.parent_pipes[row].send((command, argument))
        result, succeeded = inner.parent_pipes[row].recv()
        if not succeeded:
            raise inner.error_queue.get()[2]
        return result

    def reach(self, verb: str, name: str, argument: Value) -> object:
        inner = self.simulator.unwrapped
        # An error inside one of its workers would shut the whole vector env down.
        if not all(inner.call("has_wrapper_attr", name)):
            raise AttributeError(f"The simulators of {inner} have no attribute {name!r}.")
        if verb == "has":
            return True
        if verb == "set":
            return inner.set_attr(name, list(one_each(verb, argument, self.num_envs)))
        if verb == "get":
            return list(inner.call("get_wrapper_attr", name))
        if isinstance(argument, ByRow):
            raise ValueError(
                f"An AsyncVectorEnv can call {name!r} only in all its envs. Use a ParallelEnv."
            )
        args, kwargs = argument
        return list(inner.call(name, *args, **kwargs))


class _CartPoles(ArrayAdapter):
    """Gymnasium's native CartPole, which has no mask, but keeps its rows in public arrays."""

    def can_be_made_to_reset_rows(self) -> bool:
        return self.simulator is self.simulator.unwrapped

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        (mask, others), poles = split_mask(options), self.simulator.unwrapped
        if mask is None:
            return super().reset(seed=seed, options=others)
        kept = {name: getattr(poles, name) for name in ("state", "steps", "prev_done")}
        seeds = seed if isinstance(seed, Sequence) else [seed]
        super().reset(seed=next((each for each in seeds if each is not None), None), options=others)
        for name, old in kept.items():
            setattr(poles, name, np.where(mask, getattr(poles, name), old))
        return poles.state.T.astype(np.float32), {}


class _Pool(ArrayAdapter):
    """EnvPool, or ALE's vector env, which follows it. Their seeds are of 32 bits, with a sign."""

    _honours_mask = True

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        inner = simulator.unwrapped
        size = getattr(inner, "batch_size", None) or inner.num_envs
        if getattr(inner, "is_async", size != inner.num_envs):
            raise ValueError(
                "A vector env whose batch_size is below num_envs steps only some of its rows at a "
                "time. Make it without batch_size."
            )
        super().__init__(simulator, mode)

    def _seeds_by_row(self, seed: int | Sequence[int | None]) -> list[int]:
        """A row that gets none has -1."""
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        return [-1 if each is None else each % 2**31 for each in seeds]


class _Ale(_Pool):
    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        """It takes seeds for the rows that it resets alone."""
        seeds: Value = None
        if seed is not None:
            seeds, mask = np.array(self._seeds_by_row(seed)), split_mask(options)[0]
            seeds = seeds if mask is None else seeds[mask]
        return super().reset(seed=seeds, options=options)

    def check_gives_last_info(self) -> None:
        if self.mode is AutoresetMode.SAME_STEP:
            raise ValueError(
                "In SAME_STEP mode, ALE gives no info for an episode's last step. For info_keys, "
                "use its default autoreset mode."
            )


class _EnvPool(_Pool):
    def _declared_mode(self) -> object:
        return super()._declared_mode() or AutoresetMode.NEXT_STEP

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        mask = split_mask(options)[0]
        if isinstance(seed, int):  # Seeds for some rows come as a list.
            self._make_anew(seed)
        elif seed is not None:
            warnings.warn("EnvPool takes a seed only in a reset of all rows.", stacklevel=2)
        observation, info = super().reset(options=options)
        if mask is None:
            return observation, info
        # It returns only the rows that it has reset.
        return self._spread(observation, info["env_id"]), self._spread(info, info["env_id"])

    def _make_anew(self, seed: int) -> None:
        """It takes seeds only when it is made. So a new one does its work, under any wrappers."""
        pool = self.simulator.unwrapped
        config = pool.spec.gen_config(**pool.config | {"env_seed": self._seeds_by_row(seed)})
        new = type(pool)(type(pool.spec)(config))
        vars(new).update({name: x for name, x in vars(pool).items() if name.startswith("_render")})
        vars(pool).update({name: getattr(new, name) for name in ("reset", "step", "render")})

    def _spread(self, part: Value, rows: np.ndarray) -> Value:
        """Return some rows' arrays as those of a whole batch, whose other rows mean nothing."""
        if isinstance(part, Mapping):
            return {name: self._spread(value, rows) for name, value in part.items()}
        whole = np.repeat(part[:1], self.num_envs, 0)
        whole[rows] = part
        return whole


def array_adapter_for(simulator: Simulator, mode: AutoresetMode | str | None) -> ArrayAdapter:
    """Subclasses and wrappers of a known vector env count as it."""
    inner = simulator.unwrapped
    kinds = {
        _Ale: is_from("ale_py", inner),
        _EnvPool: is_from("envpool", inner),
        _Sync: isinstance(inner, SyncVectorEnv),
        _Async: isinstance(inner, AsyncVectorEnv),
        _CartPoles: type(inner).__module__ == "gymnasium.envs.classic_control.cartpole",
    }
    return next((cls for cls, fits in kinds.items() if fits), ArrayAdapter)(simulator, mode)
