"""What a run can learn from: its own past, another run, or a function."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor, nn

from pipeline.arrays.values import as_array, as_tensor
from pipeline.engine.modes import interacting
from pipeline.engine.node import State
from pipeline.engine.plan import resolve
from pipeline.envs.policies import Policy
from pipeline.errors import MissingKeyError
from pipeline.keys import DONE, Frame, Key, Keys
from pipeline.models.encoder import Input
from pipeline.models.fit import keys_read
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.train.deploy import policy as deployed
from pipeline.train.deploy.imported import Imported
from pipeline.train.networks import MakeNetworks
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.train.runs.space_config import origin_from_config
from pipeline.transforms import Compose, Transform

Pair = tuple[Transform, nn.Module]  # A chain, and the policy behind it.
Source = Folder | deployed.Policy | Pair | Callable[[TensorDictBase], Any]


class Teacher(NamedTuple):
    """A policy behind a chain, which together give the env's actions for raw steps.

    Attributes:
        critic: Only if its values are those that the student's critic is to give.
    """

    chain: Compose
    policy: Policy
    critic: nn.Module | None = None

    @property
    def networks(self) -> list[nn.Module]:
        return [each for each in (self.policy, self.critic) if isinstance(each, nn.Module)]

    @property
    def is_random(self) -> bool:
        """Whether it has a distribution, which says how far the student is to explore."""
        return hasattr(self.policy, "get_dist")


class OtherRun(NamedTuple):
    """The policy of another run, with the specs of the simulator that it was trained on."""

    chain: Compose
    actor: Any
    specs: FrameSpecs

    @classmethod
    def of(cls, source: Folder | deployed.Policy, networks: MakeNetworks | None) -> OtherRun:
        """``networks`` is the student's function, which may have made the teacher's too."""
        if isinstance(source, deployed.Policy):
            program = deployed.program_of(source)
            return cls(program.chain.clone(), copy.deepcopy(program.actor), program.specs)
        saved = Checkpoint.load(source)
        try:
            if not saved.run["envs_are_alike"]:
                raise TypeError(f"The envs in {source} differ in their chains, so it cannot teach.")
            specs, chain = origin_from_config(saved.run).specs, saved.whole_chain()
            make = networks if saved.run["networks"] is None else None
            return cls(chain, saved.networks(chain.transform_specs(specs), make)[0], specs)
        except ValueError as error:
            raise ValueError(
                f"Cannot load the teacher {source}. {error} To give it parts of its own, pass "
                "start_from=load_policy(run, networks=..., transform=...)."
            ) from error

    @classmethod
    def of_pair(cls, chain: Transform, policy: nn.Module, specs: FrameSpecs) -> OtherRun:
        """``specs`` are the student's, which stand in where the policy does not know its own."""
        if not isinstance(policy, nn.Module):
            raise TypeError(f"Beside a chain, start_from takes a module, but got {policy!r:.80}.")
        if isinstance(policy, Imported):
            specs = policy.simulator_specs
            policy.check_is_behind(chain, specs)
        return cls(Compose(chain.clone()), copy.deepcopy(policy), specs)

    def teacher(self, specs: FrameSpecs, device: torch.device) -> Teacher:
        """Return it for an env with these specs, or raise if it does not fit that."""
        plan = resolve(self.chain, self.specs)
        needed = plan.needed_for(keys_read(self.actor, plan.after))[1]
        known = self.specs.to(specs[DONE].device)
        for key in known.observation_keys:
            if key not in needed:
                continue
            if key not in specs.observation_keys:
                raise ValueError(
                    f"The teacher reads {key!r}, which the env lacks. It has "
                    f"{specs.observation_keys}."
                )
            ours, theirs = Input.of(specs[key]), Input.of(known[key])
            if ours._replace(white=1) != theirs._replace(white=1):
                raise ValueError(f"The teacher reads {key!r} as {theirs}, but the env has {ours}.")
        taken, written = ({k: x[k] for k in chosen_actions(x)} for x in (specs, known))
        if taken != written:
            raise ValueError(f"The teacher writes {written}, but the env takes {taken}.")
        chain = Compose(_AsKnown(known, needed), self.chain.to(specs[DONE].device))
        return Teacher(chain.freeze().eval(), self.actor.to(device).eval())


class _AsKnown(Transform):
    """Shows a chain the observations that it knows, with zeros for those that are not needed."""

    arrays = True

    def __init__(self, known: FrameSpecs, needed: set[Key]) -> None:
        super().__init__()
        self._specs = {key: known[key] for key in known.observation_keys}
        self._needed = tuple(key for key in self._specs if key in needed)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        return Keys(self._needed, tuple(self._specs))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs.without(*specs.observation_keys)
        for key, spec in self._specs.items():
            after = after.with_entry(key, specs[key] if key in self._needed else spec)
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        assert self.input_specs is not None
        observed, batch = self.input_specs.observation_keys, frame[DONE].shape[:-1]
        like = as_tensor if isinstance(frame[DONE], Tensor) else as_array
        unneeded = {k: like(x.zero(batch)) for k, x in self._specs.items() if k not in self._needed}
        others = {k: x for k, x in frame.items() if k in self._needed or k not in observed}
        return others | unneeded


def is_pair(source: object) -> TypeGuard[Pair]:
    return isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], Transform)


def is_run(source: object) -> bool:
    return isinstance(source, (str, os.PathLike, deployed.Policy))


def function_as_teacher(function: object, specs: FrameSpecs) -> Teacher:
    if not callable(function):
        raise TypeError(
            "start_from takes the folder of a run, a loaded policy, a chain with its policy, a "
            "dataset, or a function that sets the action in a TensorDict. "
            f"It got {function!r:.80}."
        )
    if hasattr(function, "get_dist") or isinstance(function, Imported):
        raise TypeError(
            "An actor cannot teach without its chain, so give start_from the folder of its run, or "
            "(chain, actor). If it reads the env's own observations, pass lambda root: actor(root)."
        )
    return Teacher(Compose(), _Controller(function, specs))


class _Controller:
    """Calls a user's function on a copy of a root, and takes from it only what the env would."""

    def __init__(self, function: Policy, specs: FrameSpecs) -> None:
        self._function, self._specs = function, specs

    def __call__(self, root: TensorDictBase) -> TensorDictBase:
        given = root.clone()
        try:
            with interacting(InteractionType.DETERMINISTIC):
                result = self._function(given)
        except KeyError as error:
            reason = " ".join(map(str, error.args))
            raise MissingKeyError(
                f"The teacher reads an entry that the env lacks: {reason:.200}. The env has "
                f"{self._specs.observation_keys}."
            ) from error
        result = given if result is None else result
        for key in chosen_actions(self._specs):
            root.set(key, self._action(result, key, root.shape))
        return root

    def _action(self, result: object, key: Key, batch: torch.Size) -> Tensor:
        spec = self._specs[key]
        if not isinstance(result, TensorDictBase) or key not in result:
            raise ValueError(f"The teacher must set {key!r} in the TensorDict that it gets.")
        action: Tensor = result[key].detach().to(spec.device)
        if action.shape != batch + spec.shape:
            raise ValueError(
                f"The teacher gave {key!r} the shape {tuple(action.shape)}. It gets a batch of "
                f"shape {tuple(batch)}, for which the env takes {tuple(batch + spec.shape)}."
            )
        typed = (
            spec.project(action.to(spec.dtype)) if is_continuous(spec) else action.to(spec.dtype)
        )
        if not (spec.is_in(typed) and (is_continuous(spec) or (typed == action).all())):
            raise ValueError(f"The teacher gave {key!r} values that are not in {spec}.")
        return typed
