"""What the author of a transform subclasses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from tensordict import TensorDictBase
from torch.distributed import ProcessGroup

from pipeline.engine import ownership
from pipeline.engine.node import (
    Node,
    State,
    all_leaves,
    author_of,
    declare_keys,
    moments_in,
    note_new_statistics,
    original_of,
    set_frozen,
    takes_arrays,
)
from pipeline.engine.recorded.actions import Whose
from pipeline.engine.recorded.batches import Recorded
from pipeline.engine.recorded.fitting import fitted_copies
from pipeline.engine.recorded.inverses import run_inverse
from pipeline.engine.recorded.transitions import run_recorded
from pipeline.engine.statistics import Statistics
from pipeline.engine.way_back import searched
from pipeline.errors import MissingKeyError
from pipeline.interrupts import uninterrupted
from pipeline.keys import Frame, Key, Keys, as_keys
from pipeline.pickles import Reduced, is_built_in, reduced
from pipeline.specs import Composite, FrameSpecs, TensorSpec
from pipeline.transforms import settings, sharing
from pipeline.transforms.guarded_values import key_list
from pipeline.transforms.saved import pickles
from pipeline.transforms.saved import state_dict as state_format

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


class Transform(Node):
    """One stage of a chain. Subclasses override any of five hooks.

    A hook gets a frame: a flat ``dict`` from key to value, with any number of leading batch
    dimensions. Hooks count dimensions from the right and never write into the values that they
    are given. On each frame ``update``, ``learn`` and ``render`` run in that order.

    Without ``in_keys``, most built-in transforms choose among the *measurements*: the observations
    other than masks, ``"episode_reward"``, ``"reward_vector"`` and a policy's memory. Where one
    takes "the one measurement" of some kind, several are an error. If there is none, it takes the
    one other observation of that kind, or raises.

    The methods for statistics and copies work alike on one transform and on a whole chain.
    ``to(device)`` moves the statistics too, which stay in float64.

    Args:
        in_keys: The keys that the transform reads. If left out, it counts as reading all.
        out_keys: The keys that it writes; by default ``in_keys``.
        in_keys_inv: The actions that ``inverse`` writes, as the env names them.
        out_keys_inv: The actions that ``inverse`` reads, as the policy names them; by default
            ``in_keys_inv``.

    Attributes:
        arrays: If true, the hooks get NumPy arrays on the host, which is several times faster,
            and tensors elsewhere. A subclass that overrides a hook has to say so again.
        history: How many past frames the output depends on, or ``None`` if there is no bound,
            which is the default for a subclass that has ``update``.
        statistics: What ``learn`` updates, for a transform that sets it.
        is_pairwise: Whether each of ``out_keys`` depends on its own entry of ``in_keys`` alone.
        settings_that_keep_state: Those whose change lets its episode state go on.
        settings_that_keep_meaning: Those whose change lets that of later transforms go on.
        settings_in_state_dict: The switches that give its saved tensors their meaning.
        draws_mark_start: Whether its first draw is 1 in an env's first episodes, and later 0.
        chunk_length: If not 0, each action in ``out_keys_inv`` holds so many consecutive ones of
            the env's, along its first dimension.
        moves_entries: Whether it shifts each frame at random, so that none may be stacked later.
        frozen: Whether it has been stopped from learning. A chain is if all its members are.
        declared_keys: The ``Keys`` that it was given.
        bound_keys: The ``Keys`` with their defaults, once its chain has resolved.
        key_pairs: Each of ``in_keys`` with its output key, for a hook to loop over.
        input_specs: The specs that reach this transform, once its chain has resolved.
        bound_constants: The result of ``make_constants``, for a subclass that has it.
    """

    arrays = False
    history: int | None = 0
    statistics: Statistics | None = None
    is_pairwise = False
    settings_that_keep_state: tuple[str, ...] = ()
    settings_that_keep_meaning: tuple[str, ...] = ()
    settings_in_state_dict: tuple[str, ...] = ()
    draws_mark_start = False
    chunk_length = 0
    moves_entries = False
    frozen = False

    _reads_only = False  # Made by shared_copy(frozen=True), so no other copy can unfreeze it.

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__()
        lists = (in_keys, out_keys, in_keys_inv, out_keys_inv)
        declare_keys(self, Keys(*(None if keys is None else as_keys(keys) for keys in lists)))

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if foreign := [name for name in _TORCHRL_HOOKS if name in vars(cls)]:
            raise TypeError(
                f"{cls.__name__} defines {foreign[0]}, which a chain never calls. "
                f"Use {_TORCHRL_HOOKS[foreign[0]]} instead."
            )
        if "update" in vars(cls) and "history" not in vars(cls) and cls.history == 0:
            cls.history = None
        if cls.arrays is True and not takes_arrays(cls):
            cls.arrays = False

    # The five hooks.

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        """Check the inputs and return the specs after this transform. Change nothing."""
        return specs

    def update(self, frame: Frame, state: State) -> State:
        """Return the new episode state, a dict of values. ``state`` is None on a first frame.

        A random transform defines ``count_draws``, and takes a further argument ``draws``.
        """
        return None

    def learn(self, frame: Frame, state: Any) -> None:
        """Update the statistics that outlive episodes.

        With a further argument ``mask``, bool of shape ``[*batch, 1]`` and true in the rows that
        count, it can run on a device without waiting for it, and be compiled.
        """

    def render(self, frame: Frame, state: Any) -> Frame:
        """Return the output frame. Change neither the state nor the statistics."""
        return frame

    def inverse(self, frame: Frame) -> Frame:
        """Map a frame of the policy's actions toward the env.

        With a further argument ``state``, it gets the episode state, to read.
        """
        return frame

    # What only learning from a teacher or a dataset needs.

    def encode(self, frame: Frame, state: Any = None) -> Frame:
        """Map a frame of the env's actions to the policy's that come nearest.

        By default they are searched for through ``inverse``, which raises if that fails.
        """
        return searched(self, frame, state)

    def fit_statistics(self, read: Callable[[], Iterable[Frame]]) -> None:
        """Set ``statistics`` in ``fit``, for a subclass that has no ``learn``.

        Each call of ``read`` goes through the data, and gives arrays of shape ``[n, *shape]`` for
        ``in_keys`` and ``in_keys_inv``.
        """

    # What is asked once, when the chain resolves.

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        """Return ``declared_keys`` with their defaults filled in from ``specs``."""
        return self.declared_keys

    def check_settings(self) -> None:
        """Raise if a setting is invalid. Constructors call it too."""
        if self.is_pairwise:
            settings.check_pairs(self, self.bound_keys)

    def count_draws(self, specs: FrameSpecs) -> int:
        """Return how many random numbers ``update`` needs for each row of a frame.

        They come as ``[*batch, count]``, uniform from 0 up to 1, and repeat with the env's seed.
        A deployed policy gets the attribute ``deployed_draw`` for each of them.
        """
        return 0

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        """Return the names of its hooks that have nothing to do here, and are to be left out."""
        return ()

    def make_constants(self, specs: FrameSpecs) -> object:
        """Return what the hooks need of the specs and the settings, as ``bound_constants``."""
        return None

    # Use on recorded data.

    def forward(
        self,
        data: TensorDictBase,
        specs: FrameSpecs | Composite | None = None,
        *,
        actions: Whose | None = None,
        pad: bool = False,
    ) -> TensorDictBase:
        """Return recorded ``data`` with its root and ``"next"`` transformed.

        Episodes begin where raw steps say so, and in other data at step 0 and after each end.
        Nothing is learned, and neither ``data`` nor any live env changes.

        Args:
            data: Transitions. A chain with history needs a dimension named ``"time"``.
            specs: The ``specs`` or the ``observation_spec`` of the env that produced the data.
                By default, the specs last resolved if they fit, and otherwise inferred ones.
            actions: ``"env"`` if the recorded actions are the env's, which then come out as the
                policy's. ``"policy"`` leaves them as they are. That is the default, unless the
                data marks them as the env's, or their shape shows that they are no chunks. A chain
                that fits actions has to be told, by this or by the data.
            pad: Where raw steps lack the earlier ones that the chain needs, go on as if their
                episode began there.
        """
        return run_recorded(self, data, specs, actions=actions, pad=pad)

    def fit(
        self: T,
        data: Recorded,
        specs: FrameSpecs | Composite | None = None,
        *,
        actions: Whose | None = None,
        pad: bool = False,
    ) -> T:
        """Replace the statistics of each transform by those of raw ``data``, and return this chain.

        Each observation counts once, without decay. The transforms are fitted in turn, each on
        the final output of those before it. One that is frozen keeps what it has learned. If
        anything fails, nothing changes.

        Args:
            data: A TensorDict, a ``ReplayBuffer``, or TensorDicts that can be iterated over again,
                as a list or a ``DataLoader`` can. An episode may go on from one to the next.
            specs, actions, pad: As in a call of the chain.

        >>> from tensordict import TensorDict
        >>> from pipeline.transforms import VecNorm
        >>> data = TensorDict(x=torch.tensor([1.0, 3.0]), batch_size=[2])
        >>> VecNorm().fit(data)(data)["x"]
        tensor([-1.,  1.])
        """
        take_statistics(fitted_copies(self, data, specs, actions, pad))
        return self

    def inv(self, data: TensorDictBase, specs: FrameSpecs | None = None) -> TensorDictBase:
        """Return a copy of recorded ``data`` with the policy's actions as the env takes them.

        Args:
            specs: Those of the base env; by default the ones last resolved. Without any, only a
                transform that needs no bounds and has its ``in_keys_inv`` can map actions.
        """
        return run_inverse(self, data, specs)

    def guess_env_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        """For ``inv`` without specs: return the env's specs of the actions that it maps."""
        if not is_built_in(author_of(type(self), "inverse")):
            settings.check_names_actions(self)
        pairs = self.declared_keys.action_pairs
        if absent := [key for _, key in pairs if key not in given]:
            raise MissingKeyError(
                f"The data has no action {absent[0]!r}. Its keys are {list(given)}."
            )
        return {sent: given[received] for sent, received in pairs}

    # Keys. Defaults show here once the chain has resolved.

    @property
    def in_keys(self) -> list[Key]:
        """The keys that it reads. Defaults are filled in once its chain has resolved."""
        return key_list(self.bound_keys.in_keys)

    @in_keys.setter
    def in_keys(self, keys: KeyList) -> None:
        settings.assign_keys(self, in_keys=keys)

    @property
    def out_keys(self) -> list[Key]:
        """The keys that it writes."""
        return key_list(self.bound_keys.writes)

    @out_keys.setter
    def out_keys(self, keys: KeyList) -> None:
        settings.assign_keys(self, out_keys=keys)

    @property
    def in_keys_inv(self) -> list[Key]:
        """The actions that it maps, as the env names them."""
        return key_list(self.bound_keys.in_keys_inv)

    @in_keys_inv.setter
    def in_keys_inv(self, keys: KeyList) -> None:
        settings.assign_keys(self, in_keys_inv=keys)

    @property
    def out_keys_inv(self) -> list[Key]:
        """The actions that it maps, as the policy names them."""
        keys = self.bound_keys.out_keys_inv
        return key_list(self.bound_keys.in_keys_inv if keys is None else keys)

    @out_keys_inv.setter
    def out_keys_inv(self, keys: KeyList) -> None:
        settings.assign_keys(self, out_keys_inv=keys)

    @property
    def parent(self) -> Any:
        """A read-only env of the base env and the transforms before this one, or ``None``."""
        holder = ownership.holder_of(self)
        return None if holder is None else holder.parent_of(original_of(self))

    # Statistics and copies.

    @uninterrupted
    def freeze(self: T) -> T:
        """Stop this copy from learning. ``train()`` and ``eval()`` have no effect on learning."""
        for leaf in leaves_of(self):
            set_frozen(leaf, True)
        return self

    @uninterrupted
    def unfreeze(self: T) -> T:
        """Let this copy learn again, and return it."""
        for leaf in leaves_of(self):
            set_frozen(leaf, False)
            leaf._reads_only = False
        return self

    @uninterrupted
    def reset_stats(self) -> None:
        """Forget what has been learned, in every copy that shares the statistics."""
        for leaf in leaves_of(self):
            if (moments := moments_in(leaf)) is not None:
                moments.reset()
                note_new_statistics(leaf)

    def all_reduce(self, group: ProcessGroup | None = None) -> None:
        """Merge the statistics of all ranks of a ``torch.distributed`` group.

        Every rank calls it, with the same chain. A sample counts once, however often it is called.
        """
        sharing.all_reduce(filter(None, map(moments_in, leaves_of(self))), group)

    def clone(self: T) -> T:
        """Return a copy with statistics of its own and no owner, as pickle and ``deepcopy`` do."""
        return copy.deepcopy(self)

    def frozen_copy(self: T) -> T:
        """Return a clone that does not learn."""
        return self.clone().freeze()

    def shared_copy(self: T, frozen: bool | None = None) -> T:
        """Return a copy with no owner, linked to the same statistics, parameters and buffers.

        Args:
            frozen: Whether the copy is frozen. By default it is if the original is.
        """
        shared = [
            *(leaf.statistics for leaf in leaves_of(self)),
            *self.parameters(),
            *self.buffers(),
        ]
        linked = copy.deepcopy(self, {id(item): item for item in shared})
        if frozen is not None:
            for leaf in leaves_of(linked):
                set_frozen(leaf, bool(frozen))
                leaf._reads_only = bool(frozen)
        return linked

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        """Return statistics, parameters and buffers as tensors. Episode state is left out."""
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state.update(state_format.entries(self, prefix))
        return state

    @uninterrupted
    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load statistics, parameters and buffers, or raise and load none of another chain's."""
        state_format.check(self, state_dict)
        return state_format.load_checked(self, state_dict, strict, assign)

    # What nn.Module and Python call.

    def _load_from_state_dict(self, state: dict[str, object], prefix: str, *args: object) -> None:
        state_format.load_own(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    @uninterrupted
    def _apply(self: T, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> T:
        # For to(), cuda(), float() and the like. Statistics follow the device, and stay float64.
        super()._apply(fn, recurse)
        if (moments := moments_in(self)) is not None:
            moments.move({k: fn(table.new_empty(0)).device for k, table in moments.tables.items()})
        ownership.note_edit(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if settings.is_edit(self, name, value):
            settings.change(self, name, value)
        else:
            super().__setattr__(name, value)

    def __copy__(self: T) -> T:
        # A shallow copy would share its tables of buffers and hooks with the original.
        return self.shared_copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(type(self), "pipeline.transforms", self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state_of(self, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.attributes_from(type(self), state))
        settings.guard_all(self)

    def extra_repr(self) -> str:
        return settings.shown(self)


def leaves_of(chain: Transform) -> list[Transform]:
    """Return the transforms in ``chain`` that do the work, at any depth."""
    return [cast(Transform, leaf) for _, leaf in all_leaves(chain)]


@uninterrupted
def take_statistics(copies: Mapping[Node, Node]) -> None:
    """Load each transform from its fitted copy, or raise and load none."""
    states = {leaf: fitted.state_dict() for leaf, fitted in copies.items()}
    for leaf, state in states.items():
        try:
            state_format.check(leaf, state)
        except ValueError:
            raise ValueError(
                f"The data does not fit the env that the chain is in. Its {type(leaf).__name__} "
                f"gets {leaf.input_specs} there, and {copies[leaf].input_specs} from the data."
            ) from None
    for leaf, state in states.items():
        state_format.load_checked(leaf, state, strict=True, assign=False)


def reads_only(transform: Transform) -> bool:
    return transform._reads_only
