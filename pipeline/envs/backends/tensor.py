"""Batched simulators that take and return tensors, as envs of this library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from pipeline.arguments import check_bool
from pipeline.arrays import CPU, Rows, as_array, as_tensor, take
from pipeline.envs.backends.extras import InfoKeys
from pipeline.envs.backends.simulators import reach
from pipeline.envs.backends.source import SimulatorCore
from pipeline.envs.backends.tensor_adapters import adapter_for, unwrapped
from pipeline.envs.backends.tensor_driver import TensorDriver
from pipeline.envs.base import EnvBase
from pipeline.envs.core import Episode, Options, Prepared, Simulation
from pipeline.envs.layout import Layout, as_tensors
from pipeline.envs.origin import Origin
from pipeline.envs.tally import InfoTally, Totals
from pipeline.keys import DONE, Frame, Key


class TensorEnv(EnvBase):
    """A batched simulator that follows Gymnasium's vector calls on tensors.

    It needs ``num_envs``, ``single_observation_space``, ``single_action_space``, ``device``,
    ``reset`` and ``step``, and no base class. It may reuse its buffers. The envs of Isaac Lab,
    mjlab and ManiSkill, and rsl_rl's ``VecEnv``, are recognised as they are. Keys and specs are as
    for ``GymWrapper``. On a device, a step reads no value on the host.

    Args:
        autoreset_mode: A ``gymnasium.vector.AutoresetMode`` or its name; by default the
            simulator's ``metadata["autoreset_mode"]``. With ``SAME_STEP``, the simulator gives the
            whole batch's last observations as ``info["final_obs"]``. With ``DISABLED``, it gets
            ``reset(options={"reset_mask": mask})``, where the mask may be all false.
        info_keys: Entries of ``info`` to add as observations, as for ``GymWrapper``.
        observation_keys: Keep only these entries, or branches, of a Dict observation space.
        reward_vector_size: For a simulator that gives several rewards, as for ``GymWrapper``.
        repeat_last_observation: Where a ``SAME_STEP`` simulator gives no last observation, take
            the one before. Otherwise Isaac Lab and mjlab are configured to give it, and any
            other simulator is refused at the end of its first episode.

    >>> import gymnasium as gym
    >>> simulator = gym.wrappers.vector.NumpyToTorch(gym.make_vec("CartPole-v1", 8))
    >>> TensorEnv(simulator).rollout(3)["next", "observation"].shape
    torch.Size([8, 3, 4])
    """

    _core: TensorCore

    def __init__(
        self,
        simulator: Any,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        info_keys: InfoKeys = None,
        observation_keys: Key | Iterable[Key] | None = None,
        reward_vector_size: int | None = None,
        repeat_last_observation: bool = False,
    ) -> None:
        check_bool("repeat_last_observation", repeat_last_observation)
        adapter = adapter_for(simulator, autoreset_mode)
        if repeat_last_observation and adapter.mode is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"In {adapter.mode.name} mode no last observation is lost, so leave out "
                "repeat_last_observation."
            )
        reading = info_keys, observation_keys, reward_vector_size
        core = TensorCore(TensorDriver(adapter, *reading, repeat_last_observation))
        super().__init__(core.batch, core)

    def __repr__(self) -> str:
        adapter = self._core.driver.adapter
        name = type(unwrapped(adapter.simulator)).__name__
        return f"TensorEnv({name}, batch_size={tuple(self.batch_size)}, device={adapter.device})"


class TensorCore(SimulatorCore):
    """On a device, or compiled, the tensor stepper calls its driver. Otherwise, it does."""

    driver: TensorDriver

    def __init__(self, driver: TensorDriver) -> None:
        # What a simulator makes in inference mode it cannot write into outside of that mode.
        simulation = Simulation(inference=torch.is_inference_mode_enabled())
        super().__init__(driver.adapter.batch, simulation)
        self.driver = driver

    @property
    def simulator(self) -> Any:
        return self.driver.adapter.simulator

    def splits_lists(self) -> bool:
        return False

    @property
    def can_reset_rows(self) -> bool:
        return self.driver.adapter.resets_rows

    def describe(self) -> Prepared:
        adapter = self.driver.adapter
        on_tensors = adapter.device != CPU or self.simulation.compiler is not None
        fillers = adapter.mode is AutoresetMode.NEXT_STEP
        specs, agents = self.driver.specs, adapter.agent_names
        return Prepared(Layout(specs, self.batch, adapter.device, fillers, {}, on_tensors, agents))

    def follow_edit(self, episode: Episode) -> Episode:
        frame = self._tensors(episode.frame) if self.layout.on_tensors else episode.frame
        return Episode(frame, self.prepare(), episode.moment)

    # On the host, frames hold NumPy arrays on the memory of the driver's tensors.

    def step_simulators(self, actions: Frame, then_reset: bool) -> Frame:
        assert self.episode is not None
        with self.simulation.checking(self.layout.all_rows):
            frame = self.driver.step(self._tensors(actions), self._tensors(self.episode.frame))
        return _arrays(frame)

    def reset_simulators(self, rows: Rows | None, options: Options) -> Frame:
        if rows is None or self.episode is None:
            with self.simulation.checking(self.layout.all_rows):
                return _arrays(self.driver.reset(None, options, {}))
        mask = np.zeros((*self.batch, 1), bool)
        mask[rows] = True
        with self.simulation.checking(as_tensor(mask)):
            frame = self.driver.reset(as_tensor(mask), options, self._tensors(self.episode.frame))
        return take(_arrays(frame), rows)

    def _tensors(self, frame: Frame) -> Frame:
        return as_tensors(frame, self.driver.specs)

    def check_rows(self, rows: Rows, plain: bool) -> None:
        resets_itself = self.driver.adapter.mode is AutoresetMode.SAME_STEP
        if not (self.can_reset_rows or (plain and resets_itself and self._have_ended(rows))):
            raise ValueError(
                "This simulator cannot reset some rows and leave the others. Reset all of it, or "
                "use one whose autoreset mode is DISABLED."
            )

    def _have_ended(self, rows: Rows) -> bool:
        return bool(as_tensor(self.current().frame[DONE], CPU)[rows].all())

    def seed(self, seed: int) -> None:
        self.driver.next_seed = seed

    def reach_simulators(self, verb: str, name: str, argument: Any) -> Any:
        return reach(self.simulator, verb, name, argument)

    def last_info(self) -> Any:
        return self.driver.info

    def tally_info(self, names: Sequence[str]) -> Totals:
        earlier, self.driver.tally = self.driver.tally, InfoTally(names)
        return {} if earlier is None else earlier.totals()

    def origin(self) -> Origin:
        has_method = self.driver.mask_method is not None
        return Origin(*self.driver.spaces, self.driver.specs.to(CPU), has_mask_method=has_method)

    def copies_episodes(self) -> bool:
        return True

    def close_simulators(self) -> None:
        close = getattr(self.simulator, "close", None)
        if close is not None:
            close()


def _arrays(frame: Frame) -> Frame:
    return {key: as_array(value) for key, value in frame.items()}
