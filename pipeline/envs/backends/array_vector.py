"""A Gymnasium vector env of NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from pipeline.arrays.rows import Rows
from pipeline.arrays.values import stack_frames
from pipeline.envs.backends.adapters.array_simulators import ArrayAdapter
from pipeline.envs.backends.adapters.protocol import MASK, Seed, Value
from pipeline.envs.backends.array_reading import ArrayReader, Reading
from pipeline.envs.backends.mask_method import method_of, rows_have_method
from pipeline.envs.backends.same_step import final_observations, share_memory
from pipeline.envs.backends.vector import VectorSource
from pipeline.envs.infos import Info
from pipeline.envs.source import Options
from pipeline.keys import TERMINATED, Frame


class ArrayVectorSource(VectorSource):
    adapter: ArrayAdapter
    reader: ArrayReader
    cannot_reset_rows = (
        "This vector env cannot reset some rows and leave the others. Reset all of it, "
        "or use a SerialEnv."
    )

    def __init__(
        self,
        adapter: ArrayAdapter,
        reading: Reading,
        can_reset_rows: bool | None,
        device: torch.device | None,
    ) -> None:
        env = adapter.simulator
        spaces = adapter.single_observation_space, adapter.single_action_space
        if reading.pixels and adapter.mode is AutoresetMode.SAME_STEP:
            raise ValueError(
                "A SAME_STEP vector env cannot render an episode's last frame. For from_pixels, "
                "use another autoreset mode or a SerialEnv."
            )
        if reading.info_keys:
            adapter.check_gives_last_info()
        has_masks = bool(method_of(env)) or rows_have_method(env.unwrapped)
        reader = ArrayReader(env, adapter.batch, spaces, reading, has_masks)
        super().__init__(env, reader, adapter.batch, device)
        self.adapter = adapter
        self.can_reset_rows = adapter.resets_rows if can_reset_rows is None else can_reset_rows
        self.has_fillers = adapter.mode is AutoresetMode.NEXT_STEP and not self.can_reset_rows
        self._seeds = np.full(adapter.num_envs, None)  # For each row's next reset.

    def avoid_fillers(self) -> None:
        if self.has_fillers and self.adapter.can_be_made_to_reset_rows():
            self.can_reset_rows, self.has_fillers = True, False
            self.simulation.moment = object()
            self.note_edit()

    def seed(self, seed: int) -> None:
        self._seeds[:] = range(seed, seed + len(self._seeds))

    def _has_seed_for(self, rows: Rows) -> bool:
        return self.can_reset_rows and any(seed is not None for seed in rows.pick(self._seeds))

    def _after_step(self, observation: Value, info: Info, flags: Frame) -> Frame:
        if self.has_fillers and info and final_observations(info) is not None:
            raise ValueError(
                'The vector env gives "final_obs", so it resets episodes within their last step, '
                'and not in the next one. Pass autoreset_mode="same_step" to GymWrapper.'
            )
        observed = self.reader.observed(observation, info)
        if self.reader.mask_method is not None:
            resets_itself = self.adapter.mode is AutoresetMode.SAME_STEP
            observed |= self._masks(resets_itself | ~flags[TERMINATED][:, 0])
        return observed

    def _masks(self, asked: np.ndarray) -> Frame:
        """Return the masks of these rows. The others, whose games are over, allow everything."""
        assert self.reader.mask_method is not None
        if method := method_of(self.simulator):
            results = [mask if is_asked else None for mask, is_asked in zip(method(), asked)]
        else:
            results = [
                self.adapter.mask_of(row) if asked[row] else None for row in range(len(asked))
            ]
        return stack_frames([self.reader.mask_method.read(result) for result in results])

    def _with_last_observations(
        self, ended: Rows, observation: Value, info: Info, before: Frame
    ) -> Frame:
        reader, final, count = self.reader, final_observations(info), int(ended.flags.sum())
        if final is None or share_memory(final, observation):
            raise ValueError(
                'A SAME_STEP vector env must give "final_obs" in its info, as a copy of the '
                "observations from before its reset, but gave none."
            )
        if isinstance(final, np.ndarray) and final.dtype == object:
            last = reader.observations.read_each(list(ended.pick(final)))
        else:
            last = reader.observations.read(_rows_of(final, ended), (count,))
        if reader.extras is not None:
            last |= ended.take(reader.extras.read(info.get("final_info", {})))
        self.adapter.check_last_frames(last, ended.take(self._held), reader.extras is not None)
        if reader.mask_method is not None:
            last |= stack_frames([reader.mask_method.read(None)] * count)
        return ended.merged([self._held], [last])[0]

    def _restarted(self, rows: Rows, options: Options) -> Frame:
        mask = np.ones(self.batch, bool) if rows.is_all else rows.flags[:, 0].copy()
        if not mask.all():
            if not self.can_reset_rows:
                raise ValueError(
                    "This vector env does not reset by itself, and is not known to honour "
                    '"reset_mask". If it does, pass can_reset_rows=True to GymWrapper.'
                )
            options = {**(options or {}), MASK: mask}
        observation, self.info = self.adapter.reset(seed=self._seed_for(mask), options=options)
        self._seeds[mask] = None
        observed = self.reader.observed(observation, self.info)
        return observed if self.reader.mask_method is None else observed | self._masks(mask)

    def _seed_for(self, mask: np.ndarray) -> Seed:
        seeds = np.where(mask, self._seeds, None).tolist()  # type: ignore[call-overload]
        if None not in seeds:
            return seeds[0]
        return seeds if any(seed is not None for seed in seeds) else None


def _rows_of(value: Value, rows: Rows) -> Value:
    """Return some rows of a batch of observations. The others may hold anything."""
    if isinstance(value, Mapping):
        return {name: _rows_of(part, rows) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_rows_of(part, rows) for part in value)
    return rows.pick(np.asarray(value))
