"""An env of this library as an rsl_rl ``VecEnv``."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from rsl_rl.env import VecEnv
from rsl_rl.runners import OffPolicyRunner
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from pipeline.bridges.driver import Driver, callers
from pipeline.envs import EnvBase
from pipeline.envs.backends.attributes import unwrapped
from pipeline.envs.backends.source import simulators_have, source_of
from pipeline.envs.backends.vector import VectorSource
from pipeline.keys import DONE, NEXT, REWARD, TERMINATED, Key, nest
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.train.deploy.imported import Imported
from pipeline.transforms import Compose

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
        for _, runner in callers("rsl_rl"):
            if hasattr(runner, "alg"):
                self._check_normalisers(runner.alg)
                if isinstance(runner, OffPolicyRunner) and self._driver.core.origin().learns:
                    raise ValueError(
                        "The chain is learning, so the steps in rsl_rl's replay buffer would go "
                        "stale. Fit the chain or run it for a while, and freeze() it."
                    )

    def _check_normalisers(self, algorithm: Any) -> None:
        networks = [each for each in vars(algorithm).values() if isinstance(each, nn.Module)]
        model: Any
        for model in (part for network in networks for part in network.modules()):
            if getattr(model, "obs_normalization", False):
                self._driver.check_not_normalised(model.obs_groups, "rsl_rl's obs_normalization")
        if getattr(algorithm, "reward_normalization", False):
            self._driver.check_not_normalised([REWARD], "rsl_rl's reward_normalization")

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
        if actions.shape != (shape := (self.num_envs, self.num_actions)):
            raise ValueError(f"The actions must have shape {shape}, not {tuple(actions.shape)}.")
        data = nest({self._action: actions.reshape(self._action_shape)}, self._env.batch_size)
        transition, root = self._env.step_and_maybe_reset(data)
        after = transition[NEXT]
        time_outs = (after[DONE] & ~after[TERMINATED]).flatten()
        extras = self._logs() | {"time_outs": time_outs, "final_obs": self._seen(after)}
        return self._seen(root), after[REWARD].flatten(), after[DONE].flatten(), extras

    def _seen(self, data: TensorDictBase) -> TensorDict:
        return _as_groups(data, self._groups)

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
        origin = self._driver.core.origin()
        return _Policy(actor, origin.specs, Compose(*origin.chains))


def _as_groups(data: TensorDictBase, keys: Sequence[Key]) -> TensorDict:
    rows = data.numel()
    groups = {key: data[key].reshape((rows, *data[key].shape[data.ndim :])).float() for key in keys}
    return nest(groups, [rows])


class _Policy(Imported):
    def __init__(self, actor: Any, specs: FrameSpecs, chain: Compose) -> None:
        super().__init__(specs, chain)
        # The distribution of its last update cannot be copied, and the mean does not need it.
        last = getattr(actor.distribution, "__dict__", {}).values()
        self.actor = copy.deepcopy(actor, {id(x): None for x in last if hasattr(x, "rsample")})
        self.requires_grad_(False).eval()
        after = chain.transform_specs(specs)
        self.in_keys = [*actor.obs_groups, *getattr(actor, "obs_groups_2d", ())]
        self.out_keys = chosen_actions(after)
        self._shape = after[self.out_keys[0]].shape

    def forward(self, root: TensorDictBase) -> TensorDictBase:
        action = self.actor(_as_groups(root, self.in_keys))
        return root.set(self.out_keys[0], action.reshape(root.shape + self._shape))
