"""An env of this library as an rsl_rl ``VecEnv``."""

from __future__ import annotations

import copy
from typing import Any

from rsl_rl.env import VecEnv
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from pipeline.bridges.driver import Driver, callers
from pipeline.envs import EnvBase
from pipeline.envs.backends.attributes import unwrapped
from pipeline.envs.backends.source import simulators_have, source_of
from pipeline.envs.backends.vector import VectorSource
from pipeline.keys import DONE, NEXT, REWARD, TERMINATED, Key, nest
from pipeline.specs.masks import is_continuous

_FOR_THE_LOGGER = ("log", "episode", "images")


class RslRlEnv(VecEnv):
    """What ``to_rsl_rl`` gives. Agents have a row each."""

    def __init__(self, env: EnvBase) -> None:
        self._driver = driver = Driver(env, "rsl_rl", self._check_learner)
        self._env, self._source, specs = env, source_of(driver.core), driver.layout.specs
        self._groups, (self._action, *others) = specs.observation_keys, driver.layout.action_keys
        if others or not is_continuous(specs[self._action]):
            raise ValueError(
                f"rsl_rl gives one continuous action, but this env takes {env.action_spec}."
            )
        self._action_shape = env.batch_size + specs[self._action].shape
        self.num_envs, self.num_actions = env.batch_size.numel(), specs[self._action].shape.numel()
        self.device = env.device
        self.cfg = self._of_simulator("cfg") if simulators_have(driver.core, "cfg") else {}

    def _check_learner(self) -> None:
        algorithms = (x.alg for _, x in callers("rsl_rl") if hasattr(x, "alg"))
        for model in (each for algorithm in algorithms for each in vars(algorithm).values()):
            if getattr(model, "obs_normalization", False):
                advice = "Set obs_normalization to False, or leave out that transform."
                self._driver.check_not_normalised(model.obs_groups, "A model of rsl_rl", advice)

    def get_observations(self) -> TensorDict:
        self._driver.check()
        return self._seen(
            self._env.observe() if self._driver.core.is_running else self._env.reset()
        )

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        self._driver.check()
        return self._seen(self._env.reset()), {}

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        self._driver.check_step()
        data = nest({self._action: actions.reshape(self._action_shape)}, self._env.batch_size)
        transition, root = self._env.step_and_maybe_reset(data)
        after = transition[NEXT]
        time_outs = (after[DONE] & ~after[TERMINATED]).flatten()
        extras = self._logs() | {"time_outs": time_outs, "final_obs": self._seen(after)}
        return self._seen(root), after[REWARD].flatten(), after[DONE].flatten(), extras

    def _seen(self, data: TensorDictBase) -> TensorDict:
        specs = self._driver.layout.specs
        groups = {key: data[key].reshape(self.num_envs, *specs[key].shape) for key in self._groups}
        return nest(groups, [self.num_envs])

    def _logs(self) -> dict[str, Any]:
        """Return those of the step, and of any reset that followed it."""
        if not isinstance(self._source, VectorSource) or not self._source.takes_tensors:
            return {}
        infos = self._source.step_info, self._source.info or {}
        return {
            name: {**infos[0].get(name, {}), **infos[1].get(name, {})}
            for name in _FOR_THE_LOGGER
            if name in infos[0] or name in infos[1]
        }

    # What the runner reads of the simulator itself.

    def _of_simulator(self, name: str) -> Any:
        value = self._env.get_attr(name)
        return value[0] if self._source.splits_lists() else value

    @property
    def max_episode_length(self) -> int | Tensor:
        return self._of_simulator("max_episode_length")

    @property
    def episode_length_buf(self) -> Tensor:
        return self._of_simulator("episode_length_buf")

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: Tensor) -> None:
        self._env.set_attr("episode_length_buf", lengths)

    @property
    def unwrapped(self) -> Any:
        return unwrapped(getattr(self._source, "simulator", None))

    def close(self) -> None:
        self._env.close()

    def policy_of(self, runner: Any) -> nn.Module:
        """Return a copy of a runner's actor, as a policy for the env that this was made of."""
        actor = runner.alg.get_policy()
        if actor.is_recurrent:
            raise ValueError(
                f"The {type(actor).__name__} keeps its memory inside, where no export can reach it."
            )
        return _Policy(actor, self._action, self._driver.layout.specs[self._action].shape)


class _Policy(nn.Module):
    def __init__(self, actor: Any, action: Key, shape: tuple[int, ...]) -> None:
        super().__init__()
        # The distribution of its last update cannot be copied, and the mean does not need it.
        last = getattr(actor.distribution, "__dict__", {}).values()
        self.actor = copy.deepcopy(actor, {id(x): None for x in last if hasattr(x, "rsample")})
        self.in_keys = [*actor.obs_groups, *getattr(actor, "obs_groups_2d", ())]
        self.out_keys, self._shape = [action], shape
        self.requires_grad_(False).eval()

    def forward(self, root: TensorDictBase) -> TensorDictBase:
        rows = root.numel()
        groups = {
            key: root[key].reshape(rows, *root[key].shape[root.ndim :]) for key in self.in_keys
        }
        action = self.actor(nest(groups, [rows]))
        return root.set(self.out_keys[0], action.reshape(root.shape + self._shape))
