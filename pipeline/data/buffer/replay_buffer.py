"""The replay buffer."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from pipeline import limits
from pipeline.arguments import as_count, as_number
from pipeline.data.buffer import files, sampling
from pipeline.data.buffer.access import Access
from pipeline.data.buffer.fields import Fields, as_stored, check_keys, fields_of, with_marks_of
from pipeline.data.buffer.indices import as_positions, as_updates
from pipeline.data.buffer.n_step import N_STEP_KEYS, check_n_step_fields, read_n_step
from pipeline.data.buffer.priorities import Priorities
from pipeline.data.buffer.readers import Reader, reader_for
from pipeline.data.buffer.storage import MISSING, Storage
from pipeline.data.buffer.streams import Streams
from pipeline.engine.modes import restoring_modes
from pipeline.engine.recorded.actions import Specs, Whose, check_has_source, check_whose, has_source
from pipeline.engine.recorded.raw_or_not import check_is_raw
from pipeline.engine.recorded.specs import float_dtypes, in_dtypes
from pipeline.interrupts import uninterrupted
from pipeline.keys import ENV_ACTION, STEP_INDEX, TIME, VALID, Frame, flatten, nest, path
from pipeline.transforms import Transform
from pipeline.transforms.borrowed import Borrowed
from pipeline.transforms.compose import Member, as_transform

__all__ = ["ReplayBuffer"]

INDEX, WEIGHT = "index", "weight"
F = TypeVar("F", bound=Callable[..., Any])


def _writing(method: F) -> F:
    """Make a method's change whole or absent, for other threads and after an interrupt."""

    @functools.wraps(method)
    def call(self: ReplayBuffer, *args: Any, **kwargs: Any) -> Any:
        with self._access.lock:
            return method(self, *args, **kwargs)

    return cast(F, uninterrupted(call))


class ReplayBuffer:
    """A ring of transitions with any keys, which the first write fixes.

    Steps are linked into episodes, as :meth:`extend` describes, and so make up histories, n-step
    samples and slices. Linked steps store each observation once, so a buffer is about half the size
    of its transitions. A step that nothing follows costs one more observation, and each step costs
    16 bytes of links. Threads may write and sample at the same time.

    ``len(buffer)`` is the number of steps held. ``buffer[indices]`` reads them by an integer, a
    slice, a mask or an array, with 0 the oldest.

    Args:
        capacity: How many transitions it holds. A new one then replaces the oldest.
        transform: A chain to run on whatever is read, such as ``env.transform`` on a buffer fed
            with ``data["raw"]``. It is borrowed: its edits and statistics show in the next sample,
            as does a chain that replaces it in its env.
        actions: ``"env"`` or ``"policy"``, to mark each step that is written as having their
            actions. The env's are read as the policy's, as in a call of the chain.
        specs: Those of the env under the chain, if that needs them and is in none.
        alpha: Draw steps by priority, with this exponent; see :meth:`sample`. By default, draw them
            uniformly.
        beta: The exponent of the importance weights, 0.4 by default.
        n_step: Read transitions over so many steps, as ``objectives.n_step_transitions`` gives
            them; see :meth:`sample`.
        gamma: The discount of those transitions. Given alone, it means ``n_step=1``.
        seed: Of the sampling, and of the chain's random transforms. By default it is drawn from
            torch's global generator.
        scratch_dir: Keep the data in memory-mapped temporary files in this directory, which vanish
            with the buffer. Only links and priorities stay in RAM.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> from pipeline.transforms import CatFrames
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), CatFrames(N=4, dim=-1), keep_raw=True)
    >>> buffer = ReplayBuffer(1000, transform=env.transform)
    >>> buffer.extend(env.rollout(50, break_when_any_done=False)["raw"])
    >>> len(buffer), buffer.sample(32)["next", "observation"].shape
    (50, torch.Size([32, 16]))
    """

    def __init__(
        self,
        capacity: int,
        transform: Member | None = None,
        *,
        actions: Whose | None = None,
        specs: Specs = None,
        alpha: float | None = None,
        beta: float | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        seed: int | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._capacity = as_count("capacity", capacity, limit=limits.BUFFER_STEPS)
        check_whose(actions)
        self._actions, self._specs = actions, specs
        self._has_env_actions = False
        self._priorities: Priorities | None = None
        self._beta = 0.4
        if alpha is not None:
            self._priorities = Priorities(self._capacity, as_number("alpha", alpha, high=1))
        if beta is not None:
            self.beta = beta
        if gamma is None and n_step is not None:
            raise TypeError("n_step needs gamma, the discount by which rewards are summed.")
        self._gamma = None if gamma is None else as_number("gamma", gamma, high=1)
        self._n_step = 1 if n_step is None else as_count("n_step", n_step, limit=limits.FRAMES)
        self._directory = None if scratch_dir is None else Path(scratch_dir).absolute()
        self._access = Access(mapped=scratch_dir is not None)
        self._streams: Streams | None = None
        self._reader: Reader | None = None
        self._generator: np.random.Generator
        self._clears = 0
        self.transform = transform
        self.set_seed(int(torch.randint(2**62, ())) if seed is None else seed)

    def __len__(self) -> int:
        return 0 if self._streams is None else len(self._streams.storage)

    @property
    def capacity(self) -> int:
        """The most steps that it holds, after which new ones overwrite the oldest."""
        return self._capacity

    @property
    def nbytes(self) -> int:
        """The size of the buffer's arrays, in RAM or mapped."""
        held = 0 if self._streams is None else self._streams.storage.nbytes
        return held + (0 if self._priorities is None else self._priorities.nbytes)

    @property
    def oldest_index(self) -> int:
        """The ``"index"`` of ``buffer[0]``, which is how many steps have been overwritten."""
        return 0 if self._streams is None else self._streams.storage.oldest

    @property
    def transform(self) -> Transform | None:
        """The borrowed chain. Edit it, or assign another."""
        return self._borrowed.chain

    @transform.setter
    @_writing
    def transform(self, transform: Member | None) -> None:
        chain = None if transform is None else as_transform(transform)
        if self._streams is not None:
            self._reader = self._reader_for(chain, self._streams.storage.fields)
        self._borrowed = Borrowed(chain)

    @property
    def actions(self) -> Whose | None:
        """Whose actions all that is written has, or ``None`` if the data is to say."""
        return self._actions

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or ``None`` if steps are drawn uniformly."""
        return None if self._priorities is None else self._priorities.alpha

    @property
    def beta(self) -> float | None:
        """The exponent of the importance weights. Assign to it to anneal it."""
        return None if self._priorities is None else self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._prioritised("beta")
        self._beta = as_number("beta", beta, high=1)

    @property
    def n_step(self) -> int | None:
        """How many steps a sampled transition spans at most."""
        return None if self._gamma is None else self._n_step

    @property
    def gamma(self) -> float | None:
        """The discount of n-step samples."""
        return self._gamma

    def set_seed(self, seed: int) -> None:
        """Seed the draws of samples, slices, minibatches and random transforms."""
        self._generator = np.random.Generator(np.random.PCG64(as_count("seed", seed, least=0)))

    # Writing.

    @_writing
    def add(self, data: TensorDictBase, *, from_reset: bool = False, raw: bool = False) -> None:
        """Store one transition, with batch shape ``[]``, as the next step of stream 0.

        Args:
            from_reset, raw: As in ``extend``.
        """
        leaves, streams = self._leaves(data), self._streams
        if data.batch_size:
            raise ValueError(
                f"add takes one transition, but got batch shape {tuple(data.batch_size)}. "
                "Use extend for a rollout, or for one step of several envs."
            )
        step = None if streams is None else streams.storage.exact_step(leaves)
        if streams is None or step is None:
            fields = self._fields_for(leaves, 0)
            step = as_stored(fields, leaves, ())
        else:
            fields = streams.storage.fields
        streams = self._begin_write(fields, leaves, data.batch_size, raw)
        count = streams.storage.count
        streams.add(step, from_reset)
        if self._priorities is not None:
            self._prioritise_since(count)

    @_writing
    def extend(self, data: TensorDictBase, *, from_reset: bool = False, raw: bool = False) -> None:
        """Store a batch, in order of time and then of env. Filler rows are left out.

        Raw steps say where they stand, so they may come in any shape and from any env. In other
        data, consecutive steps lie along the dimension named ``"time"``, and every other row is a
        stream of its own. So a batch without that dimension is one step from each of many envs. If
        its rows plainly go on from one another, n-step samples follow them, and a chain with
        history asks for ``"time"``.

        The first of these rules that applies places a step without an index.

        1. The first steps of a write with ``from_reset=True`` start episodes.
        2. A step after a ``done`` or a filler in its stream starts an episode. That holds across
           writes only if the new write has as many streams as the last, and continues all those
           whose episodes were running.
        3. A step whose root equals its stream's last ``"next"``, bit for bit, continues that
           episode. What is compared are all keys that both the root and ``"next"`` have, other
           than the flags, the action and the reward.
        4. Any other step has an unknown history, as after a gap.

        Args:
            from_reset: For steps without an index: every stream begins an episode with this write.
            raw: For steps without an index: they have not been through the buffer's chain.
        """
        leaves = self._leaves(data)
        batch, names = tuple(data.batch_size), list(data.names)
        if not batch:
            raise ValueError(
                "extend takes a batch, but got batch shape (). Use add for one transition, or "
                "give the TensorDict its batch_size."
            )
        fields = self._fields_for(leaves, len(batch))
        steps = as_stored(fields, leaves, batch)
        if 0 in batch:
            return
        streams = self._begin_write(fields, leaves, data.batch_size, raw)
        may_need_order = self._n_step > 1 or self.transform is not None
        is_flat = names == [None] and STEP_INDEX not in leaves
        is_flattened = may_need_order and is_flat and streams.looks_flattened(steps)
        if is_flattened and self._current_reader(streams.storage).history:
            raise ValueError(
                "This flat batch holds consecutive steps that do not say where their episodes "
                'begin, which a chain with history needs. Give data["raw"], pass the rollout '
                'unflattened, or name one env\'s steps with data.refine_names("time").'
            )
        count, axis = streams.storage.count, names.index(TIME) if TIME in names else None
        try:
            streams.extend(steps, batch, axis, from_reset, is_flattened)
        finally:
            self._prioritise_since(count)

    def merge(self, other: ReplayBuffer) -> None:
        """Store the steps of ``other`` as it holds them, with their episodes and priorities."""
        if not isinstance(other, ReplayBuffer):
            raise TypeError(
                f"merge takes a ReplayBuffer, but got {type(other).__name__}. Use extend for data."
            )
        if other is self:
            raise ValueError("A buffer cannot be merged into itself.")
        # In one order, so that two threads that merge in opposite directions never deadlock.
        first, second = sorted([self._access, other._access], key=id)
        with first.lock, second.lock:
            self._merge(other)

    @_writing
    def _merge(self, other: ReplayBuffer) -> None:
        if other._streams is None or not len(other):
            return
        other._access.check_read()
        source = other._streams.storage
        held = source.fields if self._streams is None else self._streams.storage.fields
        fields = with_marks_of(held, source.fields)
        check_keys(fields, source.fields)
        for key, field in source.fields.items():
            if fields[key] != field:
                raise ValueError(
                    f"This buffer holds {key!r} as {fields[key]}, and the other as {field}."
                )
        if other._has_env_actions:
            self._take_env_actions(fields)
        streams = self._storing(fields)
        count = streams.storage.count
        try:
            slots = streams.merge(source)
        finally:
            self._prioritise_since(count)
        if self._priorities is not None and other._priorities is not None:
            here = (count + np.arange(len(slots))) % self._capacity
            self._priorities.set(here, other._priorities.values[slots])

    @_writing
    def clear(self) -> None:
        """Forget all steps, streams and priorities. The keys and the memory are kept."""
        self._access.note_write()
        self._clears += 1
        if self._streams is not None:
            self._streams.storage.clear()
            self._streams = Streams(self._streams.storage)
        if self._priorities is not None:
            self._priorities = Priorities(self._capacity, self._priorities.alpha)

    @_writing
    def update_priority(self, index: Any, priority: object) -> None:
        """Set the priorities of sampled steps. Those overwritten since are skipped.

        An ``"index"`` names the same step after later writes. To read that step, use
        ``buffer[index - buffer.oldest_index]``.

        Args:
            index: A sample's ``"index"``, ``[n]``.
            priority: Numbers from 0 up, ``[n]`` or ``[n, 1]``, or one number for all.

        >>> buffer = ReplayBuffer(10, alpha=1.0, seed=0)
        >>> buffer.extend(TensorDict(x=torch.tensor([10, 11, 12]), batch_size=[3]))
        >>> buffer.update_priority([0, 1, 2], [0.0, 5.0, 0.0])
        >>> buffer.sample(4)["x"].tolist()
        [11, 11, 11, 11]
        """
        priorities, oldest = self._prioritised("update_priority"), self.oldest_index
        numbers, values = as_updates(index, priority, oldest + len(self))
        held = numbers >= oldest
        priorities.set(numbers[held] % self._capacity, values[held])

    # Reading.

    def sample(self, batch_size: int) -> TensorDict:
        """Draw ``[batch_size]`` transitions with replacement, among those with their history.

        With ``alpha``, a step's chance is in proportion to ``(priority + 1e-8) ** alpha``, and a
        new step gets the highest priority so far. A sample then has two more entries.

        - ``"index"``, int64 ``[n]``, is the step's number, counted from 0 since the last ``clear``.
        - ``"weight"``, float32 ``[n, 1]``, is
          ``(least chance in the buffer / this step's chance) ** beta``. Slices, minibatches and
          indexing ignore priorities, and give a weight of 1.

        With ``n_step``, a transition spans ``k`` steps: ``n_step``, or fewer at an episode's end or
        the write position. These entries have shape ``[n, 1]``.

        - ``("next", "reward")`` is the discounted sum of ``k`` rewards, each after the chain.
        - ``"steps_to_next_obs"`` is ``k``.
        - ``"discount"`` is ``gamma ** k``, or 0 after termination.
        """
        if type(batch_size) is not int or not 0 < batch_size <= limits.ROWS:
            batch_size = as_count("batch_size", batch_size, limit=limits.ROWS)
        with self._access.lock:
            storage, reader = self._ready()
            if self._priorities is None:
                slots = sampling.uniform(storage, self._generator, batch_size, reader.history)
                frame = self._read(storage, reader, slots)
            else:
                slots = self._priorities.draw(storage, self._generator, batch_size, reader.history)
                frame = self._read(storage, reader, slots)
                frame[WEIGHT] = self._priorities.weights(slots, self._beta)[:, None]
        return _as_tensordict(frame, (batch_size,))

    def sample_slices(self, num_slices: int, length: int) -> TensorDict:
        """Draw ``[num_slices, length]`` consecutive steps, each row from one episode of one env.

        The last dimension is named ``"time"``. A slice never crosses the write position. All such
        runs are equally likely, whatever the priorities.
        """
        shape = as_count("num_slices", num_slices), as_count("length", length)
        limits.check_limit("num_slices times length", shape[0] * shape[1], limits.ROWS)
        with self._access.lock:
            storage, reader = self._ready()
            starts = sampling.uniform(
                storage, self._generator, shape[0], reader.history, shape[1] - 1
            )
            slots = sampling.walk(storage.following, starts, shape[1]).T.flatten()
            return _as_tensordict(self._read(storage, reader, slots), shape, [None, TIME])

    def minibatches(self, size: int) -> Iterator[TensorDict]:
        """Yield each step that has its history once, shuffled. The last batch may be shorter.

        >>> buffer = ReplayBuffer(10)
        >>> buffer.extend(TensorDict(x=torch.arange(5), batch_size=[5]))
        >>> [len(batch) for batch in buffer.minibatches(2)]
        [2, 2, 1]
        """
        size = as_count("size", size)
        with self._access.lock:
            storage, reader = self._ready()
            order = self._generator.permutation(sampling.usable_slots(storage, reader.history))
            contents = (self._clears, storage.oldest, reader.history)

        def read(slots: np.ndarray) -> TensorDict:
            with self._access.lock:
                reader = self._current_reader(storage)
                if (self._clears, storage.oldest, reader.history) != contents:
                    raise RuntimeError(
                        "Steps were cleared or overwritten, or the chain's history was changed, "
                        "during a pass of minibatches. Start a new pass."
                    )
                return _as_tensordict(self._read(storage, reader, slots), slots.shape)

        return (read(order[start : start + size]) for start in range(0, len(order), size))

    def raw_batches(self) -> Iterator[TensorDict]:
        """Yield each step once and without the chain, episode after episode, as ``fit`` reads them.

        The index in an episode counts from the first of its steps that is held. Steps that were
        written without their order come without a dimension of time.
        """
        with self._access.lock:
            storage = self._ready_storage()
            contents = self._clears, storage.oldest
            slots, index = sampling.by_episode(storage)
            is_ordered = 2 * np.sum(storage.previous[slots] == MISSING) <= len(slots) + 1
        for chunk in storage.chunks(len(slots)):
            with self._access.lock:
                if (self._clears, storage.oldest) != contents:
                    raise RuntimeError("Steps were cleared or overwritten while they were read.")
                steps = storage.values(slots[chunk])
                self._access.check_read()
            if is_ordered:
                steps[STEP_INDEX] = index[chunk, None]
            yield _as_tensordict(steps, slots[chunk].shape, [TIME] if is_ordered else None)

    def __getitem__(self, indices: Any) -> TensorDict:
        """Return steps by an integer, slice, mask or array of positions, with 0 the oldest.

        If the chain has history, the root gains ``"valid"``, bool ``[..., 1]``. It is false for a
        step whose history is missing, which comes out as if its episode began where the data does.
        """
        with self._access.lock:
            positions = as_positions(indices, len(self))
            if self._streams is None:
                return TensorDict({}, positions.shape)
            storage = self._streams.storage
            reader = self._current_reader(storage)
            slots = (storage.oldest + positions.reshape(-1)) % self._capacity
            frame = self._read(storage, reader, slots)
            if reader.history:
                frame[VALID] = sampling.usable(storage, slots, reader.history)[:, None]
            return _as_tensordict(frame, positions.shape)

    # Files.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all but the transform and specs to one file, which is replaced only when whole.

        Saving and loading copy 4 MB at a time, so a memory-mapped buffer need not fit in RAM.
        """
        with self._access.lock:
            files.save(self._contents(), Path(path), self._access.check_read)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        transform: Member | None = None,
        *,
        specs: Specs = None,
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> ReplayBuffer:
        """Return a buffer that goes on as the saved one would have. The file is only read.

        Args:
            scratch_dir: Map the data from this directory. A buffer that was memory-mapped when it
                was saved is by default mapped from the directory of ``path``.

        Raises:
            ValueError: If the file is truncated, damaged, foreign or from a newer release.
        """
        directory = None if scratch_dir is None else Path(scratch_dir).absolute()
        saved = files.load(
            Path(path), directory, lambda settings: ReplayBuffer(**settings, seed=0)._contents()
        )
        buffer = cls(**saved.settings, specs=specs, seed=0, scratch_dir=saved.directory)
        buffer._generator, buffer._streams = saved.generator, saved.streams
        buffer._has_env_actions = _marks_env_actions(saved.streams)
        buffer._priorities, buffer.transform = saved.priorities, transform
        return buffer

    def _contents(self) -> files.Contents:
        settings = {name: getattr(self, name) for name in files.SETTINGS}
        return files.Contents(
            settings, self._directory, self._generator, self._streams, self._priorities
        )

    def __repr__(self) -> str:
        keys = [] if self._streams is None else list(self._streams.storage.fields)
        return f"ReplayBuffer({len(self)} of {self._capacity} steps, keys={keys})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_transform" in state:  # Pickled before a buffer followed its env.
            state["_borrowed"] = Borrowed(state.pop("_transform"))
        earlier = {"_access": Access(mapped=False), "_actions": None, "_specs": None}
        vars(self).update(
            earlier | {"_has_env_actions": _marks_env_actions(state["_streams"])} | state
        )

    def _leaves(self, data: TensorDictBase) -> Frame:
        if type(data) is not TensorDict and not isinstance(data, TensorDictBase):
            raise TypeError(
                f"A buffer stores a TensorDict, but got {type(data).__name__}. "
                "Wrap a dict as TensorDict(data, batch_size)."
            )
        leaves = flatten(data)
        if self._actions is not None:
            leaves[ENV_ACTION] = torch.full((*data.shape, 1), self._actions == "env", device="cpu")
        if ENV_ACTION in leaves and (chain := self._borrowed.chain) is not None:
            return in_dtypes(leaves, float_dtypes(chain, leaves, data.ndim, self._specs))
        return leaves

    def _fields_for(self, leaves: Frame, batch_dims: int) -> Fields:
        if self._streams is None:
            return fields_of(leaves, batch_dims)
        return with_marks_of(self._streams.storage.fields, leaves)

    def _begin_write(self, fields: Fields, leaves: Frame, batch: torch.Size, raw: bool) -> Streams:
        """Return the streams to write to, or raise if the chain would misread these steps."""
        chain = self._borrowed.chain
        if chain is not None and not raw and STEP_INDEX not in leaves:
            check_is_raw(chain, leaves, batch)
        if chain is not None and not has_source(leaves) and has_source(fields):
            check_has_source(chain, leaves)
        if ENV_ACTION in leaves and not self._has_env_actions and leaves[ENV_ACTION].any():
            self._take_env_actions(fields)
        return self._storing(fields)

    def _take_env_actions(self, fields: Fields) -> None:
        self._reader = reader_for(self.transform, fields, self._specs, has_env_actions=True)
        self._has_env_actions = True

    def _reader_for(self, chain: Transform | None, fields: Fields) -> Reader:
        return reader_for(chain, fields, self._specs, self._has_env_actions)

    def _storing(self, fields: Fields) -> Streams:
        self._access.note_write()
        streams = self._streams or self._allocate(fields)
        if len(fields) > len(streams.storage.fields):
            streams.storage.add_marks(fields)
        return streams

    def _allocate(self, fields: Fields) -> Streams:
        added = [INDEX, WEIGHT] if self._priorities is not None else []
        if self._gamma is not None:
            check_n_step_fields(fields)
            added += N_STEP_KEYS
        for key in fields:
            if path(key)[0] in added:
                raise ValueError(
                    f"This buffer adds {path(key)[0]!r} to its samples, so the data cannot have "
                    "that key. Rename or exclude it."
                )
        reader = self._reader_for(self.transform, fields)
        streams = Streams(Storage(fields, self._capacity, self._directory))
        self._streams, self._reader = streams, reader
        return streams

    def _prioritised(self, needed_by: str) -> Priorities:
        if self._priorities is None:
            raise ValueError(f"{needed_by} is for prioritised buffers. Build one with alpha=0.6.")
        return self._priorities

    def _prioritise_since(self, count: int) -> None:
        if self._priorities is not None:
            oldest = self.oldest_index
            slots = np.arange(max(count, oldest), oldest + len(self)) % self._capacity
            self._priorities.set(slots, np.full(len(slots), self._priorities.highest))

    def _ready_storage(self) -> Storage:
        if self._streams is None or not self._streams.storage.count:
            raise ValueError("The buffer is empty. Call add or extend before sampling.")
        return self._streams.storage

    def _ready(self) -> tuple[Storage, Reader]:
        storage = self._ready_storage()
        self._generator = self._access.own_generator(self._generator)
        return storage, self._current_reader(storage)

    def _current_reader(self, storage: Storage) -> Reader:
        if self._reader is None or not self._reader.is_current(self.transform):
            self._reader = self._reader_for(self.transform, storage.fields)
        return self._reader

    @restoring_modes
    def _read(self, storage: Storage, reader: Reader, slots: np.ndarray) -> Frame:
        reader.generator = self._generator = self._access.own_generator(self._generator)
        reader.check_read(storage)
        if self._gamma is None:
            frame = reader.read(storage, slots)
        else:
            frame = read_n_step(reader, storage, slots, self._n_step, self._gamma)
        self._access.check_read()
        if self._priorities is not None:
            frame[INDEX] = storage.numbers(slots)
            frame[WEIGHT] = np.ones((len(slots), 1), np.float32)
        return frame


def _marks_env_actions(streams: Streams | None) -> bool:
    if streams is None or ENV_ACTION not in streams.storage.columns:
        return False
    return bool(streams.storage.columns[ENV_ACTION][: len(streams.storage)].any())


def _as_tensordict(
    frame: Frame, batch: tuple[int, ...], names: list[str | None] | None = None
) -> TensorDict:
    if len(batch) != 1:
        frame = {key: value.reshape((*batch, *value.shape[1:])) for key, value in frame.items()}
    from_numpy, ndarray = torch.from_numpy, np.ndarray
    for key, value in frame.items():
        if type(value) is ndarray:
            frame[key] = from_numpy(value)
    return nest(frame, torch.Size(batch), None, names)
