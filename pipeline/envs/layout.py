"""What an env's data looks like, and the conversion of its frames to TensorDicts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDict

from pipeline.arrays.values import Array, as_tensor, copy
from pipeline.envs.action_readers import ActionReader, action_reader, tensor_action_reader
from pipeline.envs.raw_marks import index_spec
from pipeline.envs.tensordicts import MakeTensorDict, tensordict_maker
from pipeline.keys import (
    DONE,
    FIRST,
    FLAGS,
    NEXT,
    RAW,
    REWARD,
    STEP_INDEX,
    TRUNCATED,
    VALID,
    Frame,
    Key,
    is_under,
    join,
    nest,
    path,
)
from pipeline.specs import Composite, FrameSpecs, TensorSpec
from pipeline.specs.frame import chosen_actions
from pipeline.specs.spec import changed, fits_numpy


@dataclass(frozen=True)
class Layout:
    """Everything about an env's data that an edit can change. It is replaced, never updated.

    Attributes:
        specs: For one env of the batch.
        device: Of the TensorDicts, if one was asked for.
        fillers: Whether a row can have steps in which it does not act, marked by ``valid``. An env
            may spend one on each reset, and an agent has them while it is absent.
        raw: The entries under ``"raw"``, if the env keeps them.
        on_tensors: Whether its frames hold tensors, flags included, which nothing may read.
        agents: The names along the last batch dimension, if its rows share a world. The frame of
            an absent agent is a first frame that is done.
        has_chains: Whether there is a chain anywhere in the env, even an empty one.
    """

    specs: FrameSpecs
    batch: torch.Size
    device: torch.device | None = None
    fillers: bool = False
    raw: Mapping[Key, TensorSpec] = field(default_factory=dict)
    on_tensors: bool = False
    agents: tuple[str, ...] = ()
    has_chains: bool = False

    @cached_property
    def marks(self) -> dict[Key, TensorSpec]:
        """The steps of an env without chains are raw themselves, so they have their index."""
        if self.has_chains or STEP_INDEX in self.specs:
            return {}
        return {STEP_INDEX: index_spec(self.specs)}

    @cached_property
    def resets_by_filler(self) -> bool:
        return self.fillers and not self.agents

    @cached_property
    def has_absences(self) -> bool:
        return self.fillers and bool(self.agents)

    @property
    def worlds(self) -> torch.Size:
        """The batch shape of what resets as a whole."""
        return self.batch[:-1] if self.agents else self.batch

    def ended(self, done: Array) -> Array:
        """Return the rows that need a reset. An agent waits for the others in its world."""
        return done & done.all(-2)[..., None, :] if self.agents else done

    @cached_property
    def action_keys(self) -> list[Key]:
        return chosen_actions(self.specs)

    @cached_property
    def carried_keys(self) -> list[Key]:
        return [key for key in self.specs.action_keys if is_under(key, NEXT)]

    @cached_property
    def root_keys(self) -> list[Key]:
        return [*self.specs.observation_keys, *FLAGS]

    @cached_property
    def next_keys(self) -> list[Key]:
        return [*self.root_keys, REWARD]

    @cached_property
    def observation_spec(self) -> Composite:
        return self._composite(self.specs.observation_keys)

    @cached_property
    def full_action_spec(self) -> Composite:
        return self._composite(self.action_keys)

    @cached_property
    def action_spec(self) -> object:
        tops = {path(key)[0] for key in self.action_keys}
        if len(tops) > 1:
            return self.full_action_spec
        return self.full_action_spec[tops.pop()]

    @cached_property
    def done_spec(self) -> Composite:
        return self._composite(FLAGS)

    @cached_property
    def reward_spec(self) -> TensorSpec:
        return self.batched(self.specs[REWARD])

    @cached_property
    def of_one(self) -> Layout:
        """The layout of one env of the batch."""
        return replace(self, batch=torch.Size())

    def batched(self, spec: TensorSpec) -> TensorSpec:
        return changed(spec, shape=self.batch + spec.shape) if self.batch else spec

    def _composite(self, keys: Iterable[Key]) -> Composite:
        return Composite({key: self.batched(self.specs[key]) for key in keys}, shape=self.batch)

    @cached_property
    def action_readers(self) -> list[tuple[Key, ActionReader]]:
        reader = tensor_action_reader if self.on_tensors else action_reader
        return [(key, reader(key, self.batched(self.specs[key]))) for key in self.specs.action_keys]

    def as_root(self, frame: Frame) -> Frame:
        """Return a frame as the root of the next step, which after an end is a filler step."""
        if not self.fillers:
            return frame
        return {**frame, **self._unset_flags, VALID: ~frame[DONE]}

    def valid(self, following: Frame) -> torch.Tensor:
        """Return whether the step that led to this frame was a real one, and no filler."""
        valid, spec = as_tensor(~following[FIRST]), self.root_specs[VALID]
        return valid if fits_numpy(spec) else valid.to(spec.device)

    @cached_property
    def all_rows(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return ~self.specs[DONE].zero(self.batch)

    @cached_property
    def _unset_flags(self) -> Frame:
        unset = ~self.all_rows if self.on_tensors else np.zeros((*self.batch, 1), bool)
        return dict.fromkeys(FLAGS, unset)

    @cached_property
    def root_specs(self) -> dict[Key, TensorSpec]:
        specs = {key: self.specs[key] for key in self.root_keys}
        return specs | ({VALID: self.specs[FIRST]} if self.fillers else {})

    @cached_property
    def transition_specs(self) -> dict[Key, TensorSpec]:
        specs = self.root_specs | {key: self.specs[key] for key in self.action_keys} | self.marks
        specs |= {join(NEXT, key): self.specs[key] for key in self.next_keys}
        return specs | {join(RAW, key): spec for key, spec in self.raw.items()}

    @cached_property
    def make_root(self) -> MakeTensorDict:
        make = self._maker(self.root_specs)
        return (lambda frame: make(self.as_root(frame))) if self.fillers else make

    @cached_property
    def make_next(self) -> MakeTensorDict:
        return self._maker({key: self.specs[key] for key in self.next_keys})

    def next_with(self, spare: Frame, frame: Frame) -> TensorDict:
        """As ``make_next`` on the host, but those entries that are ``spare`` are not copied."""
        own = {key: spare[key] if key in spare else copy(frame[key]) for key in self.next_keys}
        return nest(
            {k: as_tensor(x, self.specs[k].device) for k, x in own.items()}, self.batch, self.device
        )

    @cached_property
    def make_raw(self) -> MakeTensorDict:
        return self._maker(self.raw)

    def _maker(self, specs: Mapping[Key, TensorSpec]) -> MakeTensorDict:
        return tensordict_maker(specs, self.batch, self.device, self.on_tensors)

    def difference(self, other: Layout) -> str | None:
        """Describe the first way in which two envs' data differs, if there is one."""
        if (self.batch, self.fillers) != (other.batch, other.fillers):
            return f"the batch sizes are {self.batch} and {other.batch}, or only one has fillers"
        if self.agents != other.agents:
            return f"the agents are {list(self.agents)} and {list(other.agents)}"
        for ours, theirs, where in (
            (self.specs, other.specs, ""),
            (self.raw, other.raw, 'under "raw", '),
        ):
            for key in {**ours, **theirs}:
                if ours.get(key) != theirs.get(key):
                    found = ours.get(key, "absent"), theirs.get(key, "absent")
                    return f"{where}{key!r} is {found[0]} and {found[1]}"
        return None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Layout, tuple(getattr(self, each.name) for each in fields(self))


def ending_worlds(frame: Frame, done_before_chain: Array) -> Frame:
    """Where a transform has ended an agent's episode, truncate those of the others in its world."""
    done = frame[DONE]
    if isinstance(done, torch.Tensor):
        done_before_chain = done_before_chain.to(done.device)
    is_cut = (done & ~done_before_chain).any(-2)[..., None, :]
    return frame | {TRUNCATED: frame[TRUNCATED] | (is_cut & ~done), DONE: done | is_cut}


def as_tensors(frame: Frame, specs: Mapping[Key, TensorSpec]) -> Frame:
    """Return a frame of the host as one of tensors, each on the device of its spec."""
    return {key: as_tensor(value, specs[key].device) for key, value in frame.items()}
