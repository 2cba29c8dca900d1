"""What the author of a transform subclasses, and how the rest of the library sees it."""

from __future__ import annotations

import contextlib
import copy
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn

from pipeline.arguments import as_count
from pipeline.engine.protocol import HOOKS, Binding, ChainHolder, Hooks, Keys, Position, State
from pipeline.engine.recorded import run_recorded
from pipeline.engine.recorded_actions import run_inverse
from pipeline.engine.sides import check_no_joined_twins, without_next, without_twins
from pipeline.errors import MissingKeyError
from pipeline.interrupts import uninterrupted
from pipeline.keys import Frame, Key, as_keys, path
from pipeline.specs import Composite, FrameSpecs, TensorSpec
from pipeline.transforms import ownership, sharing, state_format
from pipeline.transforms.default_keys import actor_measurements, measurements
from pipeline.transforms.guarded_values import ReadOnlyList, guarded, plain
from pipeline.transforms.migrations import idle_settings
from pipeline.transforms.moments import Moments
from pipeline.transforms.settings import (
    built_in_setting_names,
    inherited_setting_names,
    is_built_in,
    overridden_by_user,
    setting_names,
    show_settings,
    takes_state,
)
from pipeline.transforms.statistics import Statistics, moments_of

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
    _meaning_revision = 0  # Counts those after which later transforms' state no longer applies.
    _settings_that_keep_state: tuple[str, ...] = ()
    _settings_that_keep_meaning: tuple[str, ...] = ()
    _marks_start = False  # See Binding.
    _switches_in_header: tuple[str, ...] = ()  # The settings that give saved tensors their meaning.
    _spares_by_default = False  # Whether its default keys come from _candidates.
    _takes_all: bool  # Whether those are all observations, as when it was stored before 0.3.0.
    _original: Transform | None = None  # Set on a stand-in, while a chain resolves.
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
        vars(self).update(_declared=keys, _keys=keys, _takes_all=False)
        self.register_load_state_dict_pre_hook(load_hook)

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
        """Return the new episode state, a dict of tensors. ``state`` is None on a first frame.

        A random transform defines ``count_draws``, and takes a further argument ``draws``.
        """
        return None

    def learn(self, frame: Frame, state: State) -> None:
        """Update the statistics that outlive episodes.

        With a further argument ``mask``, bool of shape ``[*batch, 1]`` and true in the rows that
        count, it can run on a device without waiting for it, and be compiled.
        """

    def render(self, frame: Frame, state: State) -> Frame:
        """Return the output frame. Change neither the state nor the statistics."""
        return frame

    def inverse(self, frame: Frame) -> Frame:
        """Map a frame of the policy's actions toward the env.

        With a further argument ``state``, it gets the episode state, to read.
        """
        return frame

    def count_draws(self, specs: FrameSpecs) -> int:
        """Return how many random numbers ``update`` needs for each row of a frame.

        They come as ``[*batch, count]``, uniform from 0 up to 1, and repeat with the env's seed.
        A deployed policy gets the attribute ``deployed_draw`` for each of them.
        """
        return 0

    # Use on recorded data.

    def forward(
        self,
        data: TensorDictBase,
        specs: FrameSpecs | Composite | None = None,
        *,
        pad: bool = False,
    ) -> TensorDictBase:
        """Return recorded ``data`` with its root and ``"next"`` transformed.

        Episodes begin where raw steps say so, and in other data at step 0 and after each end.
        Actions stay as they are, nothing is learned, and neither ``data`` nor any live env changes.

        Args:
            data: Transitions. A chain with history needs a dimension named ``"time"``.
            specs: The ``specs`` or the ``observation_spec`` of the env that produced the data.
                By default, the specs last resolved if they fit, and otherwise inferred ones.
            pad: Where raw steps lack the earlier ones that the chain needs, go on as if their
                episode began there.
        """
        return run_recorded(TransformNode(self), data, specs, pad=pad)

    def inv(self, data: TensorDictBase, specs: FrameSpecs | None = None) -> TensorDictBase:
        """Return a copy of recorded ``data`` with the policy's actions as the env takes them.

        Args:
            specs: Those of the base env; by default the ones last resolved. Without any, only a
                transform that needs no bounds and has its ``in_keys_inv`` can map actions.
        """
        return run_inverse(TransformNode(self), data, specs)

    # Keys. Defaults show here once the chain has resolved.

    @property
    def in_keys(self) -> list[Key]:
        """The keys that it reads. Defaults are filled in once its chain has resolved."""
        return key_list(self._keys.in_keys)

    @in_keys.setter
    def in_keys(self, keys: KeyList) -> None:
        self._declare(in_keys=keys)

    @property
    def out_keys(self) -> list[Key]:
        """The keys that it writes."""
        keys = self._keys.out_keys
        return key_list(self._keys.in_keys if keys is None else keys)

    @out_keys.setter
    def out_keys(self, keys: KeyList) -> None:
        self._declare(out_keys=keys)

    @property
    def in_keys_inv(self) -> list[Key]:
        """The actions that it maps, as the env names them."""
        return key_list(self._keys.in_keys_inv)

    @in_keys_inv.setter
    def in_keys_inv(self, keys: KeyList) -> None:
        self._declare(in_keys_inv=keys)

    @property
    def out_keys_inv(self) -> list[Key]:
        """The actions that it maps, as the policy names them."""
        keys = self._keys.out_keys_inv
        return key_list(self._keys.in_keys_inv if keys is None else keys)

    @out_keys_inv.setter
    def out_keys_inv(self, keys: KeyList) -> None:
        self._declare(out_keys_inv=keys)

    @uninterrupted
    def _declare(self, **lists: KeyList) -> None:
        changes = {name: None if keys is None else as_keys(keys) for name, keys in lists.items()}
        self._declared = self._keys = self._declared._replace(**changes)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        """Return the declared keys with defaults filled in from ``specs``."""
        return self._declared

    def _candidates(self, specs: FrameSpecs) -> list[Key]:
        """Return the observations among which to choose default keys."""
        return specs.observation_keys if self._takes_all else measurements(specs)

    def _uses_candidates(self) -> bool:
        return self._spares_by_default and self._declared.in_keys is None

    def _pairs(self) -> list[tuple[Key, Key]]:
        return list(zip(self.in_keys, self.out_keys))

    def _check_settings(self) -> None:
        """Raise if a setting is invalid. Runs on building, and again on resolving."""
        if self._pairwise:
            self._check_pairs(self._keys)

    def _check_pairs(self, keys: Keys) -> None:
        if keys.in_keys is None:
            return
        backward = (keys.in_keys_inv or (), keys.out_keys_inv)
        for ins, written in (keys.in_keys, keys.out_keys), backward:
            outs = ins if written is None else written
            if len(ins) != len(outs) or (len(outs) > 1 and len(set(outs)) != len(outs)):
                raise ValueError(
                    f"{type(self).__name__} needs one distinct output key for each input key, "
                    f"but got {list(ins)} and {list(outs)}."
                )

    # What the code that runs a chain asks of a transform.

    def _leaves(self, running: bool = False) -> Iterator[tuple[Position, Transform]]:
        """Yield the transforms that do the work, or only the running ones, with their positions."""
        yield (), self

    def _maps_unnamed_actions(self) -> bool:
        """Whether it may have an inverse although it declares no ``in_keys_inv``."""
        return overridden_by_user(type(self), ("inverse",))

    def _guess_action(self, spec: TensorSpec) -> TensorSpec:
        """Return an env's action spec for which the policy's could be this one, or raise."""
        return spec

    def _inverse_takes_state(self, specs: FrameSpecs) -> bool:
        return takes_state(type(self).inverse)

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

    def _tensor_kernel(self) -> Hooks | None:
        """Return hooks that keep to their specs and upload no constant, if there are any."""
        return self._hooks()

    # Statistics and copies.

    @property
    def frozen(self) -> bool:
        """Whether this is frozen. A chain is if it has members and all of them are."""
        return {leaf._frozen for _, leaf in self._leaves()} == {True}

    @uninterrupted
    def freeze(self: T) -> T:
        """Stop this copy from learning. ``train()`` and ``eval()`` have no effect on learning."""
        for _, leaf in self._leaves():
            leaf._frozen = True
        return self

    @uninterrupted
    def unfreeze(self: T) -> T:
        """Let this copy learn again, and return it."""
        for _, leaf in self._leaves():
            leaf._frozen = leaf._reads_only = False
        return self

    @uninterrupted
    def reset_stats(self) -> None:
        """Forget what has been learned, in every copy that shares the statistics."""
        for _, leaf in self._leaves():
            if leaf.statistics is not None:
                moments_of(leaf.statistics).reset()
                ownership.note_edit(leaf)

    def all_reduce(self, group: Any = None) -> None:
        """Merge the statistics of all ranks of a ``torch.distributed`` group.

        Every rank calls it, with the same chain. A sample counts once, however often it is called.
        """
        every = (leaf.statistics for _, leaf in self._leaves())
        sharing.all_reduce([moments_of(each) for each in every if each is not None], group)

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
        state.update(state_format.entries(self._as_saved(), prefix))
        return state

    @uninterrupted
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load all of ``state_dict``, or raise and load nothing if it is from another chain."""
        TransformNode(self).check_state(state_dict)
        return self._load_checked(state_dict, strict, assign)

    def _load_checked(self, state: Mapping[str, Any], strict: bool, assign: bool) -> Any:
        return super().load_state_dict(state, strict, assign)

    def _as_saved(self) -> state_format.Member:
        declared = self._declared._asdict()
        keys = {name: [list(path(key)) for key in keys] for name, keys in declared.items() if keys}
        switches = {name: bool(getattr(self, name)) for name in self._switches_in_header}
        moments = None if self.statistics is None else moments_of(self.statistics)
        identity = {"type": self._saved_type(), **keys, **switches}
        return state_format.Member(identity, moments, TransformNode(self).takes_all)

    def _saved_type(self) -> str:
        return type(self).__name__

    @uninterrupted
    def _apply(self: T, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> T:
        # nn.Module calls this for to(), cuda(), float() and the like. Statistics follow the
        # device, and stay float64.
        super()._apply(fn, recurse)
        if self.statistics is not None:
            moments = moments_of(self.statistics)
            moments.move({k: fn(table.new_empty(0)).device for k, table in moments.tables.items()})
        ownership.note_edit(self)
        return self

    def __copy__(self: T) -> T:
        # A shallow copy would share its tables of buffers and hooks with the original.
        return self.shared_copy()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop(ownership.OWNERS, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_takes_all" not in state:  # It is from before 0.3.0.
            idle = idle_settings(type(self), state | self._declared._asdict())
            vars(self).update(idle, _takes_all=self._uses_candidates())
        for name in built_in_setting_names(type(self), Transform):
            self._guard(name)

    @property
    def parent(self) -> Any:
        """A read-only env of the base env and the transforms before this one, or ``None``."""
        holder = ownership.holder_of(self)
        transform = self if self._original is None else self._original
        return None if holder is None else holder.parent_of(transform)

    def __setattr__(self, name: str, value: Any) -> None:
        cls = type(self)
        if name in Keys._fields and is_built_in(cls) and name not in setting_names(cls):
            raise AttributeError(
                f"{cls.__name__} works out its own {name}. Its settings are "
                f"{list(setting_names(cls))}."
            )
        same = type(value) in (bool, int, float, str, type(None)) and name in vars(self)
        same = same and type(vars(self)[name]) is type(value) and vars(self)[name] == value
        # Changing a setting is an edit; a counter that a hook keeps on self is not.
        if (
            same
            or torch.compiler.is_compiling()
            or name not in inherited_setting_names(type(self), Transform)
        ):
            super().__setattr__(name, value)
        elif self.input_specs is None:  # As in the constructor. Nothing depends on it yet.
            self._change_setting(name, value)
        else:
            uninterrupted(self._change_setting)(name, value)

    def _state_form(self) -> Hashable:
        """Return what the episode state holds, if a setting that keeps it can change that."""
        return None

    def _change_setting(self, name: str, value: Any) -> None:
        super().__setattr__(name, plain(value))
        self._guard(name)
        self._note_change(name)

    def _guard(self, name: str) -> None:
        """Keep a setting in a form that shows writes. Users' own hooks read theirs afresh."""
        if name in vars(self) and name in built_in_setting_names(type(self), Transform):
            vars(self)[name] = guarded(vars(self)[name], self._noting_change(name))

    def _noting_change(self, name: str) -> Callable[[], None]:
        owner = weakref.ref(self)  # A transform is freed as soon as its last user lets go.

        def note() -> None:
            if (transform := owner()) is not None:
                transform._note_change(name)

        return note

    def _note_change(self, name: str) -> None:
        vars(self)["_revision"] = self._revision + 1
        if name not in self._settings_that_keep_state:
            vars(self)["_state_revision"] = self._revision
        if name not in self._settings_that_keep_meaning:
            vars(self)["_meaning_revision"] = self._revision
        ownership.note_edit(self)

    def extra_repr(self) -> str:
        return show_settings(self)


def key_list(keys: Iterable[Key] | None) -> list[Key]:
    """Return keys as a list that refuses changes, which could not reach their transform."""
    return list(keys or ()) if torch.compiler.is_compiling() else ReadOnlyList(keys or ())


def load_hook(transform: Transform, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load and remove the entries of one transform, before ``nn.Module`` loads the rest."""
    member = transform._as_saved()
    TransformNode(transform).takes_all = state_format.takes_all(member, state, prefix)
    state_format.load(member, state, prefix)
    ownership.note_edit(transform)


class TransformNode:
    """The inside of a transform, for other modules. It is the engine's ``Node``.

    As methods of ``Transform``, these would be public, and in the way of its subclasses.
    """

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    @property
    def input_specs(self) -> FrameSpecs | None:
        return self.transform.input_specs

    @property
    def written_keys(self) -> list[Key]:
        return self.transform.out_keys

    @property
    def declared_keys(self) -> Keys:
        return self.transform._declared

    @property
    def revision(self) -> int:
        return self.transform._revision

    @property
    def frozen(self) -> bool:
        return self.transform._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.transform._frozen = frozen

    @property
    def takes_all(self) -> bool | None:
        """Whether its default keys spare no observation, or ``None`` if that does not apply."""
        return self.transform._takes_all if self.transform._uses_candidates() else None

    @takes_all.setter
    def takes_all(self, takes_all: bool | None) -> None:
        self.transform._takes_all = bool(takes_all) and self.transform._uses_candidates()

    @property
    def reads_only(self) -> bool:
        return self.transform._reads_only

    @property
    def learn_takes_mask(self) -> bool:
        return "mask" in inspect.signature(type(self.transform).learn).parameters

    @property
    def moments(self) -> Moments | None:
        statistics = self.transform.statistics
        return None if statistics is None else moments_of(statistics)

    def leaves(self) -> Iterator[tuple[Position, TransformNode]]:
        running = self.transform._leaves(running=True)
        return ((position, TransformNode(leaf)) for position, leaf in running)

    def holder(self) -> ChainHolder | None:
        # A slice has no owner, and is in the env that its members are in.
        first = next(iter(leaves_of(self.transform)), self.transform)
        return ownership.holder_of(first)

    def has_two_owners(self, depth: int) -> bool:
        return ownership.has_two_owners(self.transform, depth)

    def resolve(self, specs: FrameSpecs) -> Binding:
        declared, binder = without_twins(self.declared_keys, specs), self.transform
        if declared is not self.declared_keys:
            binder = self._stand_in(_declared=declared, _keys=declared)
        keys = binder._bind_keys(specs)
        if binder is not self.transform and not binder._pairwise:
            check_no_joined_twins(self.declared_keys, keys)
        trial = self._with_keys(keys)
        trial._check_settings()
        after = trial.transform_specs(specs)
        if trial.statistics is not None:
            moments_of(trial.statistics).check_fit({key: specs[key] for key in trial.in_keys})
        changed = {}
        if trial is not self.transform:
            own = vars(self.transform)
            changed = {n: v for n, v in vars(trial).items() if n not in own or own[n] is not v}
            del changed["_original"]
        return Binding(
            trial._keys,
            after,
            trial.history,
            trial._pairwise,
            trial._lagged,
            trial._meaning_revision,
            (trial._state_revision, trial._state_form()),
            changed,
            trial._inverse_takes_state(specs),
            as_count("The result of count_draws", trial.count_draws(specs), least=0),
            trial._marks_start,
        )

    def _with_keys(self, keys: Keys) -> Transform:
        """Return the transform, or if it has other keys a stand-in that shares all the rest."""
        return self.transform if keys == self.transform._keys else self._stand_in(_keys=keys)

    def _stand_in(self, **changes: Keys) -> Transform:
        stand_in = object.__new__(type(self.transform))
        vars(stand_in).update(vars(self.transform), **changes, _original=self.transform)
        return stand_in

    def bind(self, specs: FrameSpecs, binding: Binding | None = None) -> None:
        transform = self.transform
        vars(transform)["input_specs"] = specs
        if binding is not None and binding.attributes:
            vars(transform).update(binding.attributes)
        if binding is not None and transform.statistics is not None:
            moments = moments_of(transform.statistics)
            moments.users.add(transform)
            for key in transform.in_keys:
                moments.allocate(key, specs[key].shape, specs[key].device)

    def move_statistics(self) -> None:
        moments, specs = self.moments, self.input_specs
        # A frozen copy leaves them with the copy that learns.
        if moments is None or specs is None or (self.frozen and len(moments.users) > 1):
            return
        devices = {key: specs[key].device for key in self.transform.in_keys}
        # The meta device would lose what has been learned.
        moments.move({k: d for k, d in devices.items() if d.type != "meta"}, self.transform)

    def detached(self) -> TransformNode:
        # A snapshot if other shapes would displace statistics that have yet to be filled.
        unfilled = any(n.moments and not n.moments.learned_keys() for _, n in self.leaves())
        return TransformNode(self.transform.clone() if unfilled else self.transform.shared_copy())

    def on_plain_keys(self) -> TransformNode:
        node, declared = self.detached(), without_twins(self.declared_keys, ())
        named = {n: key for n, key in node.settings().items() if n.endswith("_key") and key}
        outputs = [*(declared.out_keys or ()), *(k for n, k in named.items() if "out" in n)]
        if all(without_next(key) != key for key in declared.in_keys or ("",)):
            for key in (key for key in outputs if without_next(key) == key):
                raise ValueError(f'What is read under "next" stays there, so {key!r} has to be.')
        for name, key in named.items():
            setattr(node.transform, name, without_next(key))
        ins, outs = (keys and tuple(map(without_next, keys)) for keys in declared[:2])
        node.transform._declare(in_keys=ins, out_keys=outs)
        return node

    def on_actions_alone(self) -> TransformNode:
        node = self.detached()
        node.transform._declare(in_keys=(), out_keys=())
        return node

    def guess_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        *_, sent, received = self.declared_keys
        if sent is None and self.transform._maps_unnamed_actions():
            raise ValueError("It chooses its actions by their specs.")
        for key in (key for key in received or sent or () if key not in given):
            raise MissingKeyError(f"The data has no action {key!r}. Its keys are {list(given)}.")
        pairs = zip(sent or (), received or sent or ())
        return {key: self.transform._guess_action(given[out]) for key, out in pairs}

    def hooks(self) -> Hooks:
        return self.transform._hooks()

    def kernel(self) -> Hooks | None:
        return None if overridden_by_user(type(self.transform), HOOKS) else self.transform._kernel()

    def tensor_kernel(self) -> Hooks | None:
        users = overridden_by_user(type(self.transform), HOOKS)
        return None if users else self.transform._tensor_kernel()

    def note_change(self, setting: str) -> None:
        """Count a write into a setting's value as an edit."""
        self.transform._note_change(setting)

    def settings(self) -> dict[str, Any]:
        names = inherited_setting_names(type(self.transform), Transform)
        return {name: value for name, value in vars(self.transform).items() if name in names}

    @contextlib.contextmanager
    def with_settings(self, values: Mapping[str, Any]) -> Iterator[None]:
        attributes = vars(self.transform)
        earlier = {name: attributes[name] for name in values}
        attributes.update(values)
        try:
            yield
        finally:
            attributes.update(earlier)

    def snapshot(self) -> Callable[[], None] | None:
        moments = self.moments
        return None if moments is None else moments.snapshot()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.transform.state_dict()

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raise unless all of ``state`` can be loaded."""
        state_format.check_is_mapping(state)
        holder = self.holder()
        inputs_known = holder is not None and holder.resolves()
        members = {}
        for name, part in self.transform.named_modules(remove_duplicate=False):
            if isinstance(part, Transform):
                member, specs, prefix = part._as_saved(), part.input_specs, name and f"{name}."
                if specs and state_format.takes_all(member, state, prefix) != member.takes_all:
                    # It will choose its keys anew, which may change the shapes from here on.
                    inputs_known &= actor_measurements(specs) == specs.observation_keys
                if inputs_known and specs is not None and member.moments is not None:
                    shapes = {key: tuple(specs[key].shape) for key in part.in_keys}
                    member = member._replace(input_shapes=shapes)
                members[prefix] = member
        state_format.check(members, self.state_dict(), state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.transform.load_state_dict(state)


def load_checked(transform: Transform, state: Mapping[str, Any], strict: bool, assign: bool) -> Any:
    """Load a state dict that is known to fit."""
    return transform._load_checked(state, strict, assign)


def leaves_of(chain: Transform) -> list[Transform]:
    """Return the transforms in ``chain`` that do the work, at any depth."""
    return [leaf for _, leaf in chain._leaves()]
