"""The transform protocol."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn

from pipeline.engine.host_stage import HOOKS, Hooks, State
from pipeline.engine.plan import Keys
from pipeline.engine.recorded import run_recorded
from pipeline.keys import Frame, Key, as_keys
from pipeline.specs import Composite, FrameSpecs
from pipeline.transforms import saved_state, sharing
from pipeline.transforms.statistics import Statistics

T = TypeVar("T", bound="Transform")
KeyList = Key | Iterable[Key] | None

_TORCHRL_HOOKS = {
    "_apply_transform": "TensorTransform.transform_tensor",
    "_inv_apply_transform": "TensorTransform.inverse_tensor",
    "_call": "render",
    "_step": "update and render",
    "_reset": "update, whose state is None on a first frame,",
    "_inv_call": "inverse",
    "transform_observation_spec": "transform_specs",
    "transform_action_spec": "transform_specs",
    "transform_reward_spec": "transform_specs",
    "transform_done_spec": "transform_specs",
    "transform_input_spec": "transform_specs",
    "transform_output_spec": "transform_specs",
    "forward": "render",
}


class Transform(nn.Module):
    """One stage of a chain. Subclasses override any of five hooks.

    A hook gets a frame: a flat ``dict`` from key to tensor, with any number of leading batch
    dimensions. Hooks count dimensions from the right and never write into the tensors that they
    are given. On each frame ``update``, ``learn`` and ``render`` run in that order.

    Args:
        in_keys: The keys that the transform reads. If left out, it counts as reading all.
        out_keys: The keys that it writes; by default ``in_keys``.
        in_keys_inv: The actions that ``inverse`` writes, as the env names them.
        out_keys_inv: The actions that ``inverse`` reads, as the policy names them; by default
            ``in_keys_inv``.

    Attributes:
        history: How many past frames the output depends on, or ``None`` if there is no bound,
            which is the default for a subclass that has ``update``.
        input_specs: The specs that reach this transform, once its chain has resolved.
        statistics: What ``learn`` updates, for a transform that sets it.
    """

    history: int | None = 0
    statistics: Statistics | None = None
    input_specs: FrameSpecs | None = None

    _pairwise = False  # Whether each of out_keys depends on its own entry of in_keys alone.
    _lagged = False  # Whether history already counts the step that brought the reward or action.
    _frozen = False
    _reads_only = False  # Made by shared_copy(frozen=True), so no other copy can unfreeze it.
    _revision = 0  # Counts changes of settings.
    _state_revision = 0  # Counts those after which episode state no longer applies.
    _beside_state: tuple[str, ...] = ()  # The settings that leave episode state as valid as it was.
    _beside_tensors: tuple[str, ...] = ()  # The switches that give saved tensors their meaning.
    _owners: tuple[weakref.ref[Any], ...] = ()
    _declared: Keys
    _keys: Keys

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__()
        lists = (in_keys, out_keys, in_keys_inv, out_keys_inv)
        keys = Keys(*(None if keys is None else as_keys(keys) for keys in lists))
        vars(self).update(_declared=keys, _keys=keys)
        self.register_load_state_dict_pre_hook(saved_state.load_hook)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _TORCHRL_HOOKS.keys() & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__} defines {name}, which a chain never calls. "
                f"Use {_TORCHRL_HOOKS[name]} instead."
            )
        if "update" in vars(cls) and "history" not in vars(cls) and cls.history == 0:
            cls.history = None

    # The five hooks.

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        """Check the inputs and return the specs after this transform. Change nothing."""
        return specs

    def update(self, frame: Frame, state: State) -> State:
        """Return the new episode state, a dict of tensors. ``state`` is None on a first frame."""
        return None

    def learn(self, frame: Frame, state: State) -> None:
        """Update the statistics that outlive episodes."""

    def render(self, frame: Frame, state: State) -> Frame:
        """Return the output frame. Change neither the state nor the statistics."""
        return frame

    def inverse(self, frame: Frame) -> Frame:
        """Map a frame of the policy's actions toward the env."""
        return frame

    # Use on recorded data.

    def forward(
        self, data: TensorDictBase, specs: FrameSpecs | Composite | None = None
    ) -> TensorDictBase:
        """Return recorded ``data`` with its root and ``"next"`` transformed.

        Step 0 is taken as a first frame. Actions stay as they are, nothing is learned, and
        neither ``data`` nor any live env changes.

        Args:
            data: Transitions. A chain with history needs a dimension named ``"time"``.
            specs: The ``specs`` or the ``observation_spec`` of the env that produced the data.
                By default, the specs last resolved if they fit, and otherwise inferred ones.
        """
        return run_recorded(self, data, specs)

    # Keys. Defaults show here once the chain has resolved.

    @property
    def in_keys(self) -> list[Key]:
        return list(self._keys.in_keys or ())

    @in_keys.setter
    def in_keys(self, keys: KeyList) -> None:
        self._declare(in_keys=keys)

    @property
    def out_keys(self) -> list[Key]:
        return self.in_keys if self._keys.out_keys is None else list(self._keys.out_keys)

    @out_keys.setter
    def out_keys(self, keys: KeyList) -> None:
        self._declare(out_keys=keys)

    @property
    def in_keys_inv(self) -> list[Key]:
        return list(self._keys.in_keys_inv or ())

    @in_keys_inv.setter
    def in_keys_inv(self, keys: KeyList) -> None:
        self._declare(in_keys_inv=keys)

    @property
    def out_keys_inv(self) -> list[Key]:
        keys = self._keys.out_keys_inv
        return self.in_keys_inv if keys is None else list(keys)

    @out_keys_inv.setter
    def out_keys_inv(self, keys: KeyList) -> None:
        self._declare(out_keys_inv=keys)

    def _declare(self, **lists: KeyList) -> None:
        changes = {name: None if keys is None else as_keys(keys) for name, keys in lists.items()}
        self._declared = self._keys = self._declared._replace(**changes)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        """Return the declared keys with defaults filled in from ``specs``."""
        return self._declared

    def _pairs(self) -> list[tuple[Key, Key]]:
        return list(zip(self.in_keys, self.out_keys))

    def _check_settings(self) -> None:
        """Raise if a setting is invalid. Runs on building, and again on resolving."""
        if self._pairwise and self._keys.in_keys is not None:
            for ins, outs in (self.in_keys, self.out_keys), (self.in_keys_inv, self.out_keys_inv):
                if len(ins) != len(outs) or len(set(outs)) != len(outs):
                    raise ValueError(
                        f"{type(self).__name__} needs one distinct output key for each input "
                        f"key, but got {ins} and {outs}."
                    )

    # What the code that runs a chain asks of a transform.

    def _leaves(self) -> Iterator[tuple[tuple[int, ...], Transform]]:
        """Yield the transforms that do the work, each with its position."""
        yield (), self

    def _hooks(self) -> Hooks:
        """Return the plain torch hooks that do something."""
        cls = type(self)
        return Hooks(
            *(
                getattr(self, h) if getattr(cls, h) is not getattr(Transform, h) else None
                for h in HOOKS
            )
        )

    def _kernel(self) -> Hooks | None:
        """Return hooks that do the same on frames of NumPy arrays, if there are any."""
        return None

    # Statistics and copies.

    @property
    def frozen(self) -> bool:
        """Whether this is frozen. A chain is if it has members and all of them are."""
        return {leaf._frozen for _, leaf in self._leaves()} == {True}

    def freeze(self: T) -> T:
        """Stop this copy from learning. ``train()`` and ``eval()`` have no effect on learning."""
        for _, leaf in self._leaves():
            leaf._frozen = True
        return self

    def unfreeze(self: T) -> T:
        for _, leaf in self._leaves():
            leaf._frozen = leaf._reads_only = False
        return self

    def reset_stats(self) -> None:
        """Forget what has been learned, in every copy that shares the statistics."""
        for _, leaf in self._leaves():
            if leaf.statistics is not None:
                leaf.statistics._reset()
                leaf._changed()

    def all_reduce(self, group: Any = None) -> None:
        """Merge the statistics of all ranks of a ``torch.distributed`` group.

        Every rank calls it, with the same chain. A sample counts once, however often it is called.
        """
        every = (leaf.statistics for _, leaf in self._leaves())
        sharing.all_reduce([each for each in every if each is not None], group)

    def clone(self: T) -> T:
        """Return a copy with a snapshot of the statistics and no owner."""
        return copy.deepcopy(self)

    def frozen_copy(self: T) -> T:
        """Return a clone that does not learn."""
        return self.clone().freeze()

    def shared_copy(self: T, frozen: bool | None = None) -> T:
        """Return a copy with no owner, linked to the same statistics, parameters and buffers.

        Args:
            frozen: Whether the copy is frozen. By default it is if the original is.
        """
        shared: list[Any] = [leaf.statistics for _, leaf in self._leaves()]
        shared += [*self.parameters(), *self.buffers()]
        twin = copy.deepcopy(self, {id(item): item for item in shared})
        for _, leaf in twin._leaves() if frozen is not None else ():
            leaf._frozen = leaf._reads_only = bool(frozen)
        return twin

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        """Return statistics, parameters and buffers as tensors. Episode state is left out."""
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state.update(saved_state.entries(self, prefix))
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load all of ``state_dict``, or raise and load nothing if it is from another chain."""
        self._check_state(state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        saved_state.check(self, state)

    def __copy__(self: T) -> T:
        # A shallow copy would share its tables of buffers and hooks with the original.
        return self.shared_copy()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_owners", None)
        return state

    # Ownership.

    @property
    def parent(self) -> Any:
        """A read-only env of the base env and the transforms before this one, or ``None``."""
        env = self._env()
        return None if env is None else env._parent_of(self)

    def _live_owners(self) -> list[Any]:
        """Return the chains, or the env, that hold this: one, except in the middle of an edit."""
        return [owner for ref in self._owners if (owner := ref()) is not None]

    def _root(self) -> Transform:
        owners = self._live_owners()
        return owners[0]._root() if owners and isinstance(owners[0], Transform) else self

    def _env(self) -> Any:
        owners = self._root()._live_owners()
        return owners[0] if owners else None

    def _adopt(self, owner: object) -> None:
        vars(self)["_owners"] = (*map(weakref.ref, self._live_owners()), weakref.ref(owner))

    def _release(self, owner: object) -> None:
        vars(self)["_owners"] = tuple(ref for ref in self._owners if ref() is not owner)

    def _changed(self) -> None:
        """Empty every cache that depends on this transform, up to the outermost env."""
        for owner in self._live_owners():
            owner._changed()

    def __setattr__(self, name: str, value: Any) -> None:
        same = type(value) in (bool, int, float, str, type(None)) and name in vars(self)
        same = same and type(vars(self)[name]) is type(value) and vars(self)[name] == value
        super().__setattr__(name, value)
        # Changing a setting is an edit; a counter that a hook keeps on self is not.
        if not same and name in _all_setting_names(type(self)):
            vars(self)["_revision"] = self._revision + 1
            if name not in self._beside_state:
                vars(self)["_state_revision"] = self._revision
            self._changed()

    def extra_repr(self) -> str:
        shown = []
        for name in setting_names(type(self)):
            value = getattr(self, name, None)
            if isinstance(value, torch.Tensor):
                value = value.item() if value.numel() == 1 else f"<{tuple(value.shape)}>"
            if isinstance(value, (int, float, str, tuple, torch.dtype)) or (
                isinstance(value, list) and value
            ):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)


_cached: Any = functools.cache


@_cached
def setting_names(cls: type) -> tuple[str, ...]:
    """Return the names of the constructor's arguments, which double as attributes."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return tuple(p.name for p in parameters if p.kind != p.VAR_KEYWORD)


@_cached
def _all_setting_names(cls: type) -> frozenset[str]:
    bases = [base for base in cls.__mro__ if issubclass(base, Transform)]
    return frozenset(name for base in bases for name in setting_names(base))
