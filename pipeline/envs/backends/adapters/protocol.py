"""The simulator protocol, which is Gymnasium's vector calls, and the adapters that assume it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from pipeline.arguments import as_count
from pipeline.arrays.values import Array
from pipeline.envs.backends.attributes import Simulator, is_from, reach, unwrapped
from pipeline.envs.backends.old_api import checked_reset
from pipeline.envs.infos import Info
from pipeline.envs.source import Options
from pipeline.keys import Key
from pipeline.specs import TensorSpec
from pipeline.specs.spec import as_device

Space = spaces.Space[Any]
Value = Any  # Of a space: arrays or tensors, nested in dicts and tuples.
Seed = int | Sequence[int | None] | None  # For the whole batch, or for each row.
Reset = tuple[Value, Info]  # The observations of all rows, and the info.

MASK = "reset_mask"


class Adapter:
    """A simulator that has the protocol as it is. A subclass makes up for what its kind lacks.

    The protocol is ``num_envs``, the two single spaces, ``metadata["autoreset_mode"]``, ``step``
    and ``reset``. The other attributes say what a simulator cannot say through it.

    Attributes:
        resets_rows: Whether ``reset`` takes ``options["reset_mask"]``.
        agent_names: Those along a second batch dimension.
        added: The specs of observations that the adapter supplies, in ``info``.
        rows_are_envs: Whether ``reach`` gives, and takes, one value for each row.
    """

    agent_names: tuple[str, ...] = ()
    rows_are_envs = False

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        self.simulator = simulator
        self.num_envs = as_count("num_envs", self._attribute("num_envs"))
        self.single_observation_space, self.single_action_space = self._spaces()
        self.metadata = {"autoreset_mode": self._own_mode() if mode is None else as_mode(mode)}
        self.resets_rows = self.mode is AutoresetMode.DISABLED
        self.added: dict[Key, TensorSpec] = {}

    def step(self, action: Value) -> tuple[Value, ...]:
        return self.simulator.step(action)

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        return checked_reset(self.simulator, seed, options)

    @property
    def mode(self) -> AutoresetMode:
        return self.metadata["autoreset_mode"]

    @property
    def batch(self) -> tuple[int, ...]:
        return (self.num_envs, len(self.agent_names)) if self.agent_names else (self.num_envs,)

    def reach(self, verb: str, name: str, argument: object) -> object:
        return reach(self.simulator, verb, name, argument)

    def _attribute(self, name: str) -> Any:
        for holder in self.simulator, unwrapped(self.simulator):
            if hasattr(holder, name):
                return getattr(holder, name)
        raise TypeError(
            "A TensorEnv needs a simulator with num_envs, single_observation_space, "
            f"single_action_space, device, reset and step, but {self.simulator!r} has no {name}. "
            "For an env of NumPy arrays, use GymWrapper."
        )

    def _spaces(self) -> tuple[Space, Space]:
        for method in "reset", "step":
            self._attribute(method)
        return self._attribute("single_observation_space"), self._attribute("single_action_space")

    def _declared_mode(self) -> object:
        return (getattr(self.simulator, "metadata", None) or {}).get("autoreset_mode")

    def _own_mode(self) -> AutoresetMode:
        if (mode := self._declared_mode()) is None:
            raise ValueError(
                f"The {type(unwrapped(self.simulator)).__name__} does not say how it resets ended "
                'episodes. Pass autoreset_mode when you wrap it, or set its metadata["autoreset_'
                'mode"]: SAME_STEP if step resets them at once, NEXT_STEP if the following step '
                'does, or DISABLED if only reset(options={"reset_mask": mask}) does.'
            )
        return as_mode(mode)


class TensorAdapter(Adapter):
    """A simulator of tensors, which also has a ``device``.

    Attributes:
        takes_empty_reset: Whether its mask may be all false. If not, a reset waits for the device.
        last_observation_switch: How to make it give the last observation of an episode.
        action_limit: The size to which it clamps actions, although their space has no bounds.
    """

    takes_empty_reset = True
    action_limit: float | None = None
    last_observation_switch = (
        'Give the whole batch\'s observations from before the reset as info["final_obs"].'
    )

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        self.simulator = simulator
        self._attribute("num_envs")  # So that any other object is told this first.
        self.device = as_device(self._own_device())
        super().__init__(simulator, mode)

    def _own_device(self) -> torch.device | str:
        return self._attribute("device")

    @property
    def is_only_one(self) -> bool:
        """Whether no second simulator like it can be made in this process."""
        return is_from("isaaclab", unwrapped(self.simulator))

    def ask_for_last_observations(self) -> None:
        """Switch them on, if the simulator or one inside it has a setting for that."""
        inner = unwrapped(self.simulator)
        if is_from("isaaclab", inner) and hasattr(getattr(inner, "cfg", ()), "compute_final_obs"):
            inner.cfg.compute_final_obs = True


def split_mask(options: Options) -> tuple[Array, Options]:
    """Return the mask of the rows to reset, or ``None`` for all, and the other options."""
    others = dict(options or {})
    return others.pop(MASK, None), others or None


def as_mode(mode: object) -> AutoresetMode:
    """Return the mode of a member of ``AutoresetMode``, of its name or of its value."""
    for known in AutoresetMode:
        if mode is known or str(mode).replace("_", "").lower() == known.value.lower():
            return known
    raise ValueError(
        f"autoreset_mode must be one of {[known.name for known in AutoresetMode]} of "
        f"gymnasium.vector.AutoresetMode, but got {mode!r}."
    )
