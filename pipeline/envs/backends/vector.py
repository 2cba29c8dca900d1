"""A simulator that steps a whole batch, in any of the three autoreset modes."""

from __future__ import annotations

from gymnasium.vector import AutoresetMode

from pipeline.arrays.rows import Rows, rows_where
from pipeline.arrays.values import all_true, as_numpy
from pipeline.envs.backends.adapters.protocol import Adapter, Value
from pipeline.envs.backends.old_api import refuse_step
from pipeline.envs.backends.source import OneSimulator
from pipeline.envs.infos import Info
from pipeline.envs.source import Options
from pipeline.keys import DONE, FIRST, Frame


class VectorSource(OneSimulator):
    """Its two subclasses read arrays or tensors. What the modes mean is all here.

    In ``NEXT_STEP`` mode, a row whose episode has ended spends a filler step on its reset, unless
    it can be reset at once. In ``SAME_STEP`` mode, the simulator has reset it already: the frame
    gets the last observation, and the first one is held until it is asked for.
    """

    adapter: Adapter
    step_info: Info  # As ``info``, but a reset leaves it.
    cannot_reset_rows: str  # What to tell a user who asks for that.

    _held: Frame = {}  # noqa: RUF012 (It is replaced, and never changed.)

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        results = self.adapter.step(self.reader.write(actions))
        if len(results) != 5:
            refuse_step(results)
        observation, reward, terminated, truncated, self.info = results
        info = self.step_info = results[4] or {}
        effects = actions | self.reader.rewards(reward)
        flags = self.reader.flags(terminated, truncated)
        observed = self._after_step(observation, info, flags)
        if self.has_fillers:
            if (fillers := rows_where(before[DONE])) is not None:
                effects = {key: fillers.zeroed(value) for key, value in effects.items()}
                flags[FIRST] = before[DONE]
        elif self.adapter.mode is AutoresetMode.SAME_STEP:
            self._held = observed
            if (ended := rows_where(flags[DONE])) is not None:
                observed = self._with_last_observations(ended, observation, info, before)
        return {**observed, **effects, **flags}

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        holds_firsts = self.adapter.mode is AutoresetMode.SAME_STEP and not rows.is_all
        if holds_firsts and options is None and not self._has_seed_for(rows):
            observed, wanted = self._held, rows.without(rows_where(before[DONE]))
            if wanted is not None and (fresh := self._restarted(wanted, options)):
                observed = wanted.merged([observed], [wanted.take(fresh)])[0]
        else:
            observed = self._restarted(rows, options) or (self._held if holds_firsts else before)
            if rows.is_all:
                self._held = observed
        return self.reader.as_first(rows.take(observed))

    def check_rows(self, rows: Rows, is_plain: bool, before: Frame) -> None:
        holds_firsts = is_plain and self.adapter.mode is AutoresetMode.SAME_STEP
        if not (
            self.can_reset_rows or (holds_firsts and all_true(as_numpy(before[DONE])[rows.indices]))
        ):
            raise ValueError(self.cannot_reset_rows)

    def reach_simulators(self, verb: str, name: str, argument: object) -> object:
        return self.adapter.reach(verb, name, argument)

    def splits_lists(self) -> bool:
        return self.adapter.rows_are_envs

    def _after_step(self, observation: Value, info: Info, flags: Frame) -> Frame:
        """Return the observations that a step has given."""
        raise NotImplementedError

    def _with_last_observations(
        self, ended: Rows, observation: Value, info: Info, before: Frame
    ) -> Frame:
        """Return the held observations, but in these rows those from before their reset."""
        raise NotImplementedError

    def _restarted(self, rows: Rows, options: Options) -> Frame:
        """Reset these rows. Return the observations of all, or nothing if none was reset."""
        raise NotImplementedError

    def _has_seed_for(self, rows: Rows) -> bool:
        """Whether these rows have to be reset anew in any case, to get their seeds."""
        return False
