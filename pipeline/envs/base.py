"""The interface of every env."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from pipeline.arguments import check_bool
from pipeline.arrays.rows import ALL, rows_where
from pipeline.arrays.values import CPU, as_numpy, as_tensor
from pipeline.engine.compiling.compiler import Compiler
from pipeline.envs import stepper
from pipeline.envs.core import Core, Episode
from pipeline.envs.input_checks import check_container, read_actions, reset_mask
from pipeline.envs.policies import Policy
from pipeline.envs.random_actions import random_action
from pipeline.envs.rollout import collect
from pipeline.envs.source import Options
from pipeline.envs.transitions import replace_root
from pipeline.errors import EnvStateError
from pipeline.interrupts import uninterrupted
from pipeline.keys import DONE, NEXT, RAW, STEP_INDEX, VALID
from pipeline.specs import Composite, FrameSpecs, TensorSpec

E = TypeVar("E", bound="EnvBase")


class EnvBase:
    """An env, or a batch of envs, that takes and returns TensorDicts.

    A transition's root holds the observations, the flags ``done``, ``terminated`` and
    ``truncated``, and ``action``. Its ``"next"`` holds the observations and flags after the
    step, and ``reward``. To write an env of your own, write a Gymnasium env and wrap it.
    """

    def __init__(self, core: Core) -> None:
        if not isinstance(core, Core):
            raise TypeError("To write an env of your own, write a Gymnasium env and wrap it.")
        # The core does the work, and is shared with any env around this one. Only the outermost
        # env checks its input and builds TensorDicts.
        self._core = core

    # Specs.

    @property
    def batch_size(self) -> torch.Size:
        """The shape of the batch of envs, which is empty for a single env."""
        return self._core.batch

    @property
    def agent_names(self) -> tuple[str, ...]:
        """The agents along the last batch dimension. An env without agents has none."""
        return self._core.layout.agents

    @property
    def device(self) -> torch.device:
        """Where the flags are, and with them usually all of the data."""
        return self._core.layout.specs[DONE].device

    @property
    def observation_spec(self) -> Composite:
        """The specs of the observations under their keys, with the batch dimensions."""
        return self._core.layout.observation_spec

    @property
    def action_spec(self) -> Any:
        """The spec of the action, which is a ``Composite`` if the action is nested."""
        return self._core.layout.action_spec

    @property
    def full_action_spec(self) -> Composite:
        """The specs of the actions under their keys."""
        return self._core.layout.full_action_spec

    @property
    def reward_spec(self) -> TensorSpec:
        """The spec of the reward, of shape ``[*batch, 1]``."""
        return self._core.layout.reward_spec

    @property
    def done_spec(self) -> Composite:
        """The specs of ``done``, ``terminated`` and ``truncated``."""
        return self._core.layout.done_spec

    @property
    def input_spec(self) -> Composite:
        """``full_action_spec``, under that name as in TorchRL."""
        return Composite(full_action_spec=self.full_action_spec, shape=self.batch_size)

    @property
    def observation_spec_unbatched(self) -> Composite:
        """``observation_spec`` without the batch dimensions."""
        return self._core.layout.of_one.observation_spec

    @property
    def action_spec_unbatched(self) -> Any:
        """``action_spec`` without the batch dimensions."""
        return self._core.layout.of_one.action_spec

    @property
    def full_action_spec_unbatched(self) -> Composite:
        """``full_action_spec`` without the batch dimensions."""
        return self._core.layout.of_one.full_action_spec

    @property
    def reward_spec_unbatched(self) -> TensorSpec:
        """``reward_spec`` without the batch dimensions."""
        return self._core.layout.of_one.reward_spec

    @property
    def done_spec_unbatched(self) -> Composite:
        """``done_spec`` without the batch dimensions."""
        return self._core.layout.of_one.done_spec

    full_observation_spec, full_done_spec = observation_spec, done_spec
    full_observation_spec_unbatched = observation_spec_unbatched
    full_done_spec_unbatched = done_spec_unbatched

    @property
    def full_reward_spec(self) -> Composite:
        """The spec of the reward under its key."""
        return Composite(reward=self.reward_spec, shape=self.batch_size)

    @property
    def full_reward_spec_unbatched(self) -> Composite:
        """``full_reward_spec`` without the batch dimensions."""
        return Composite(reward=self.reward_spec_unbatched)

    @property
    def specs(self) -> FrameSpecs:
        """All specs for one env of the batch, as a chain around this env gets them."""
        return self._core.layout.specs

    @property
    def can_reset_rows(self) -> bool:
        """Whether one env of the batch can be reset while the others go on."""
        return self._core.source.can_reset_rows

    # Stepping.

    def set_seed(self, seed: int) -> int:
        """Seed the next reset, and random actions. Returns the first seed that was not used.

        Env ``i`` of a batch gets ``seed + i``. A native vector env or a tensor simulator gets
        ``seed`` alone, and decides itself what each row makes of it.
        """
        self._core.check_open()
        if not isinstance(seed, (int, np.integer)):
            raise TypeError(f"seed must be an int, but got {seed!r}.")
        if seed < 0:
            raise ValueError(f"seed must not be negative, but got {seed}.")
        self._core.seed(int(seed))
        self._core.simulation.generator = torch.Generator().manual_seed(int(seed) % 2**64)
        return int(seed) + self._core.batch.numel()

    def reset(
        self,
        tensordict: TensorDictBase | None = None,
        *,
        seed: int | None = None,
        options: Options = None,
    ) -> TensorDict:
        """Start new episodes and return the root.

        Args:
            tensordict: If it holds a bool ``"_reset"`` of shape ``[*batch, 1]``, only those envs
                are reset.
            seed: As for ``set_seed``.
            options: Passed to Gymnasium's ``reset``.
        """
        self._core.check_open()
        core, mask = self._core, reset_mask(tensordict, self._core.batch)
        if mask is not None and core.layout.agents and not core.layout.ended(mask).equal(mask):
            raise ValueError('A world resets as a whole, so "_reset" must have all its agents.')
        if mask is not None and not self._can_reset_unseen(seed):
            if mask.all():
                mask = None
            else:
                before, chosen = core.current("reset some of its rows"), rows_where(as_numpy(mask))
                if chosen is None:
                    return self.observe()
                core.source.check_rows(chosen, seed is None and options is None, before.frames[0])
        core.build()
        if seed is not None:
            self.set_seed(seed)
        stepper.reset(core, ALL if mask is None else stepper.rows_in(core.layout, mask), options)
        return _root(core.current())

    def _can_reset_unseen(self, seed: int | None) -> bool:
        """Whether any mask of rows will do, so that the host need not wait to read it."""
        core = self._core
        return core.layout.on_tensors and self.can_reset_rows and core.is_running and seed is None

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Step with the action in ``tensordict``, set its ``"next"``, and return it.

        After an episode's end it raises until you reset, unless the env has filler steps.
        """
        self._transition(tensordict, then_reset=False)
        return tensordict

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDict]:
        """Step, reset the envs whose episodes ended, and return the transition and next root."""
        episode = self._transition(tensordict, then_reset=True)
        return tensordict, episode.prepared.layout.make_root(episode.frame)

    def _transition(self, data: TensorDictBase, then_reset: bool) -> Episode:
        core = self._core
        before = core.current("step")
        layout, earlier = before.prepared.layout, before.earlier_layouts
        if before.may_have_ended:
            stepper.check_can_go_on(before)
        if type(data) is not TensorDict or data.is_locked or data.batch_size != core.batch:
            check_container(data, core.batch)
        has_next = NEXT in data
        actions = read_actions(data, before.frame, layout, earlier, has_next)
        # With flags under "next", it has been stepped before, and its root is of that step.
        is_stale = earlier or (has_next and (NEXT, DONE) in data)
        work = stepper.step(core, before, actions, then_reset)
        if is_stale:
            replace_root(data, _root(before), layout, earlier)
        following = work.following
        if work.stepped and core.batch and (spare := stepper.spare(before, work)):
            data.set(NEXT, layout.next_with(spare, following))
        else:
            data.set(NEXT, layout.make_next(following))
        if work.raw:
            data.set(RAW, layout.make_raw(work.raw))
        if not layout.has_chains and layout.marks:
            index = core.simulation.clock.last_index()
            data.set(STEP_INDEX, as_tensor(index, layout.marks[STEP_INDEX].device))
        if layout.fillers:
            data.set(VALID, layout.valid(following))
        return core.episode or before

    def observe(self) -> TensorDict:
        """Return the current root through the current chain, without stepping or learning."""
        return _root(self._core.current("be observed"))

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Set a random action in ``tensordict``, by default the current root, and return it."""
        episode = self._core.current("draw an action")
        data = self.observe() if tensordict is None else tensordict
        for key in episode.prepared.layout.action_keys:
            data.set(key, random_action(key, episode, self._core.simulation))
        return data

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Step with a random action."""
        return self.step(self.rand_action(tensordict))

    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        *,
        break_when_any_done: bool = True,
        auto_reset: bool = True,
    ) -> TensorDict:
        """Collect transitions of batch shape ``[*batch, T]``, with the last dimension ``"time"``.

        Args:
            policy: Sets the action in a root; random by default. It runs without gradients, and
                samples unless the caller has set an interaction type.
            break_when_any_done: Stop after the first step in which an episode ends, which with
                agents is a whole world's. Otherwise, reset those envs and go on.
            auto_reset: Reset all envs first. Otherwise go on from where they stand, resetting
                only those that have not started or have ended.
        """
        self._core.check_open()
        if operator.index(max_steps) < 1:
            raise ValueError(f"max_steps must be at least 1, but got {max_steps}.")
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be a callable on a TensorDict, but got {policy!r}.")
        if auto_reset or not self._core.is_running:
            stepper.reset(self._core)
        policy = self.rand_action if policy is None else policy
        return collect(self._core, max_steps, policy, break_when_any_done)

    @uninterrupted
    def compile(self: E, simulator: bool = False, **options: Any) -> E:
        """Run each step's chains through ``torch.compile``, and on a GPU in a CUDA graph.

        It returns this env, and holds for the envs inside and around it too. Edits still work at
        any time. A hook that cannot be traced runs uncompiled, with a warning that names it.

        On the CPU, a step is quicker on NumPy arrays. So an env that is there stays as it is,
        unless you name a ``backend``.

        A CUDA graph writes into the same memory at each run, so the env copies what it keeps. It
        does the same for tensors that a compiled simulator or transform assigns to its own
        attributes, or to containers and dataclasses there. Keep them nowhere else, and keep no
        views of them. If the simulator writes into its tensors in place, make it an ``nn.Module``
        and register them as buffers, or torch will skip the CUDA graph. An ``nn.Module`` should in
        turn write in place, since torch records the graph again when a module gets a new tensor.
        A policy that uses CUDA graphs too must return copies.

        Args:
            simulator: Compile the simulator's ``step`` and ``reset`` as well, for a ``TensorEnv``.
            options: For ``torch.compile``, such as ``backend`` or ``mode``.
        """
        self._core.check_open()
        check_bool("simulator", simulator)
        source = self._core.source
        if simulator and not source.takes_tensors:
            raise ValueError(
                "Only the simulator of a TensorEnv can be compiled. Leave out simulator=True to "
                "compile the chain alone."
            )
        compiler = Compiler(simulator, options)
        layout = self._core.layout if self._core.resolves() else source.describe()
        if "backend" in options or any(spec.device != CPU for spec in layout.specs.values()):
            source.simulation.compiler = compiler
            source.note_edit()
        return self

    # The simulators underneath.

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the simulator. A batch of simulators gives a list of results."""
        self._core.check_open()
        return self._core.source.reach("call", name, (args, kwargs))

    def get_attr(self, name: str) -> Any:
        """Return an attribute of the simulator. A batch of simulators gives a list."""
        self._core.check_open()
        return self._core.source.reach("get", name, None)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute. For a batch, a list or tuple gives one value for each."""
        self._core.check_open()
        self._core.source.reach("set", name, value)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return what the chains in this env have learned. Episodes and simulators are left out."""
        self._core.simulation.raise_faults(wait=True)
        return {
            prefix + name: value
            for prefix, holder in self._core.state_holders()
            for name, value in holder.state_dict().items()
        }

    @uninterrupted
    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Load all of ``state_dict``, or raise and load nothing if it is from other chains."""
        for holder, part in self._core.split_state(state_dict):
            holder.load_state_dict(part)

    def close(self) -> None:
        """Close the simulators. Specs and statistics can still be read."""
        self._core.close()

    @property
    def is_closed(self) -> bool:
        """Whether the env has been closed, by ``close`` or by the loss of a worker."""
        try:
            self._core.source.check_open()
        except EnvStateError:
            return True
        return False

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _root(episode: Episode) -> TensorDict:
    return episode.prepared.layout.make_root(episode.frame)


def check_is_env(env: object) -> None:
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an env of this library, but got {env!r}. Wrap it in GymWrapper.")


def core_of(env: EnvBase) -> Core:
    return env._core


@contextlib.contextmanager
def keeping_statistics(env: EnvBase) -> Iterator[None]:
    """Put back afterwards what the chains in ``env`` have learned so far."""
    learned = {name: value.clone() for name, value in env.state_dict().items()}
    try:
        yield
    finally:
        if learned:
            env.load_state_dict(learned)
