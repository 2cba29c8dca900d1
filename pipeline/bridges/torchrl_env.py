"""An env of this library as a TorchRL env."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torchrl import data as theirs
from torchrl import envs

from pipeline import specs as ours
from pipeline.bridges.driver import Driver, callers
from pipeline.envs import EnvBase
from pipeline.keys import (
    ACTION_MASK,
    FLAGS,
    NEXT,
    REWARD,
    VALID,
    Frame,
    Key,
    as_key,
    is_under,
    nest,
    path,
    without_next,
)

Stepped = tuple[TensorDictBase, TensorDictBase]  # A transition, and the next root.

_IDLE = (envs.Compose, envs.InitTracker, envs.TensorDictPrimer)  # They leave a step as it is.
_NORMALISERS = (envs.VecNorm, envs.VecNormV2, envs.ObservationNorm)


class TorchRLEnv(envs.TransformedEnv):
    """What ``to_torchrl`` gives. A ``Collector`` saves the state of no other kind of env."""

    # TorchRL lets no transform change the actions of an env whose class draws its own.
    rand_action = envs.EnvBase.rand_action

    def __init__(self, env: EnvBase) -> None:
        driver = Driver(env, "TorchRL", self._check_learner)
        super().__init__(_Base(driver), _Statistics(env))
        layout = driver.layout
        in_specs = {*layout.root_specs, *layout.action_keys}
        # What only a root has, such as "raw", has no place in TorchRL's specs.
        self._at_root = {
            key: spec
            for key, spec in layout.transition_specs.items()
            if key not in in_specs and not is_under(key, NEXT)
        }
        self._blanks: Frame = {}
        self._own_names = {path(key)[0] for key in (*in_specs, *self._at_root)} | {"collector"}
        self._driver = driver
        if ACTION_MASK in layout.specs:
            self.rand_action = self._allowed_action

    def _allowed_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        is_running = self._driver.core.is_running
        return (self._driver.env if is_running else self.base_env).rand_action(tensordict)

    def _check_learner(self) -> None:
        around = list(callers("torchrl"))
        wrappers = {x for _, x in around if isinstance(x, envs.TransformedEnv)} | {self}
        for module in (each for wrapper in wrappers for each in wrapper.transform.modules()):
            if isinstance(module, _NORMALISERS):
                keys = [without_next(as_key(key)) for key in module.in_keys]
                self._driver.check_not_normalised(keys, f"TorchRL's {type(module).__name__}")
        if self._driver.layout.raw:
            if len(wrappers) > 1 or any(name == envs.SerialEnv.__module__ for name, _ in around):
                self._refuse_for_raw("An env of TorchRL around this one")
            for each in self.transform.modules():
                if isinstance(each, envs.Transform) and not isinstance(each, (_Statistics, *_IDLE)):
                    self._refuse_for_raw(f"TorchRL's {type(each).__name__}")

    def _refuse_for_raw(self, cause: str) -> NoReturn:
        raise ValueError(
            f'{cause} would lose "raw", or make it differ from the steps. Do that work inside '
            "to_torchrl, or leave out keep_raw."
        )

    def empty_cache(self) -> None:
        """TorchRL calls this whenever its transforms change."""
        super().empty_cache()
        if "_driver" in vars(self):
            self._driver.check_at_next_step()

    def reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        return self._with_blanks(super().reset(tensordict, **options))

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        transition = super().step(tensordict)
        for name in {path(key)[0] for key in self._at_root}:
            transition.set(name, self.base_env.last_step[name])
        return transition

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> Stepped:
        blanks, others = self._blanks, set(tensordict.keys()) - self._own_names
        if type(self.transform) is _Statistics and others.isdisjoint((NEXT, "_step")):
            transition, root = self._step_directly(tensordict, others)
        else:
            transition, root = super().step_and_maybe_reset(tensordict)
        for key, blank in blanks.items():
            blank.copy_(transition[key])
        return transition, self._with_blanks(root)

    def _step_directly(self, tensordict: TensorDictBase, others: set[Any]) -> Stepped:
        """With nothing of TorchRL's in the way, our own call does the same in far less time."""
        driver = self._driver
        driver.check_step()
        transition, root = driver.env.step_and_maybe_reset(tensordict)
        if driver.layout.fillers:
            del transition[VALID], root[VALID]
        for name in others:  # A policy may keep state in the root.
            root.set(name, transition.get(name))
        return transition, root

    def _with_blanks(self, root: TensorDictBase) -> TensorDictBase:
        """Give a root the tensors that its step is going to fill.

        A ``Collector`` that moves between devices steps a shallow copy, and takes only its "next".
        """
        if self._at_root:
            self._blanks = self._zeros_at_root()
            for name, value in nest(self._blanks, self.batch_size).items():
                root.set(name, value)
        return root

    def fake_tensordict(self) -> TensorDictBase:
        return super().fake_tensordict().update(nest(self._zeros_at_root(), self.batch_size))

    def _zeros_at_root(self) -> Frame:
        return {key: spec.zero(self.batch_size) for key, spec in self._at_root.items()}


class _Statistics(envs.Transform):
    """Does nothing but put the chain's state into TorchRL's state dicts."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__()
        self._env = env

    def get_extra_state(self) -> dict[str, torch.Tensor]:
        return {name: value.clone() for name, value in self._env.state_dict().items()}

    def set_extra_state(self, state: dict[str, torch.Tensor]) -> None:
        self._env.load_state_dict(state)


class _Base(envs.EnvBase):
    def __init__(self, driver: Driver) -> None:
        layout = driver.layout
        super().__init__(device=layout.device, batch_size=layout.batch)
        self._driver = driver
        self.last_step: TensorDictBase = nest({}, ())
        self.full_observation_spec = self._specs_of(layout.specs.observation_keys)
        self.full_action_spec = self._specs_of(layout.action_keys)
        self.full_reward_spec, self.full_done_spec = self._specs_of([REWARD]), self._specs_of(FLAGS)
        self.is_closed = False

    def _specs_of(self, keys: Iterable[Key]) -> theirs.Composite:
        layout = self._driver.layout
        specs = theirs.Composite(shape=layout.batch, device=layout.device)
        for key in keys:
            specs[key] = _converted(layout.batched(layout.specs[key]))
        return specs

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> TensorDictBase:
        driver = self._driver
        driver.check()
        given = {name: options[name] for name in ("seed", "options") if name in options}
        return driver.env.reset(tensordict, **given).select(*driver.layout.root_keys)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        driver = self._driver
        driver.check_step()
        if "_step" in tensordict and not tensordict["_step"].all():
            raise ValueError('All rows step together, so "_step" cannot hold some of them back.')
        actions = tensordict.select(*driver.layout.specs.action_keys, strict=False)
        self.last_step = driver.env.step(actions)
        return self.last_step[NEXT]

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._driver.env.set_seed(seed)

    def to(self, device: Any) -> Any:
        if device is not None and torch.empty(0, device=device).device != self._driver.env.device:
            raise ValueError(
                f"The env is on {self._driver.env.device}. To have it on {device}, end its chain "
                "with a DeviceCastTransform."
            )
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._driver.env.close()
        self.is_closed = True

    def __del__(self) -> None:
        """TorchRL would close the env, which its owner may go on using."""


def _converted(spec: ours.TensorSpec) -> theirs.TensorSpec:
    common: Any = {"shape": spec.shape, "device": spec.device, "dtype": spec.dtype}
    if isinstance(spec, ours.Bounded):
        return theirs.Bounded(spec.low.expand(spec.shape), spec.high.expand(spec.shape), **common)
    if isinstance(spec, ours.MultiCategorical):
        return theirs.MultiCategorical(spec.nvec, **common, remove_singleton=False)
    if isinstance(spec, ours.Binary):
        return theirs.Binary(**common)
    if isinstance(spec, ours.OneHot):
        return theirs.OneHot(spec.n, **common)
    if isinstance(spec, ours.Categorical):
        return theirs.Categorical(spec.n, **common)
    return theirs.Unbounded(**common)
