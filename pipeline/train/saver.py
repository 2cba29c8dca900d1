"""Putting together a run's checkpoints: as it is, and as it was before an edit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from pipeline.envs import TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.origin import Origin
from pipeline.train.edits import Edits
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.folder import RunFolder
from pipeline.train.saved_parts import saved_env


class Saver:
    """Adds the envs and the edits to what ``progress`` gives, which is all else."""

    def __init__(
        self,
        env: TransformedEnv,
        origin: Origin,
        from_factory: bool,
        edits: Edits,
        progress: Callable[[], Checkpoint],
    ) -> None:
        self._env, self._origin, self._from_factory = env, origin, from_factory
        self._edits, self._progress = edits, progress

    def checkpoint(self) -> Checkpoint:
        progress = self._progress()
        return self._joined(progress, self._saved_env(progress.run["step"]))

    def note_env(self, step: int) -> None:
        """An edit comes without notice, so what it will change is taken beforehand."""
        self._before_edit = self._saved_env(step)

    def keeper(self, folder: RunFolder, due_by: int) -> contextlib.AbstractContextManager[None]:
        """Take the run as it was before an edit, for the case that this loses something.

        Args:
            due_by: The step up to which planned edits are being made.
        """
        before = self._joined(self._progress(), self._before_edit)

        @contextlib.contextmanager
        def keeping() -> Iterator[None]:
            folder.save(before)  # Distilling takes long, and may be killed.
            yield
            later = list(self._edits.after(due_by).items())
            folder.keep_before_edit(Checkpoint(before.run | {"edits": later}, before.tensors))

        return keeping()

    def _saved_env(self, step: int) -> Checkpoint:
        self._edits.note(self._env.transform, step)  # Freezing a member is no edit.
        batch = self._env.base_env
        if self._from_factory and not batch.is_closed:  # Its chains may have changed.
            self._origin = core_of(batch).origin()
        return saved_env(self._env, self._origin, self._from_factory)

    def _joined(self, progress: Checkpoint, env: Checkpoint) -> Checkpoint:
        edits = {"chains": self._edits.past, "edits": list(self._edits.planned.items())}
        return Checkpoint(progress.run | edits | env.run, progress.tensors | env.tensors)
