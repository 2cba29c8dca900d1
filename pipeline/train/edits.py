"""The edits that a run plans for its chain, and the record of the chains that it has had."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pipeline.envs import TransformedEnv
from pipeline.envs.batches.undo import Undo
from pipeline.envs.transformed import chain_core_of
from pipeline.models.fit import Fit
from pipeline.train.chain_changes import change_chain
from pipeline.train.refits.chains import without_statistics
from pipeline.train.runs.saved_chains import chain_digest, chain_to_config
from pipeline.transforms import Compose


@dataclass
class Edits:
    """Both are by step: ``planned`` has whole chains, and ``past`` the digest of each."""

    planned: dict[int, dict[str, object]]
    past: list[list[Any]] = field(default_factory=list)

    def are_due(self, step: int) -> bool:
        return any(at <= step for at in self.planned)

    def make_due(self, chain: Compose, step: int) -> Iterator[str]:
        """Make the edits that are due, and say what each changed. They stay in the plan."""
        for config in [config for at, config in self.planned.items() if at <= step]:
            yield change_chain(chain, config)

    def after(self, step: int) -> dict[int, dict[str, object]]:
        return {at: config for at, config in self.planned.items() if at > step}

    def note(self, chain: Compose, step: int) -> None:
        """Add the chain to the record if it has changed."""
        digest = chain_digest(chain_to_config(chain))
        earlier = [entry for entry in self.past if entry[0] < step]
        is_new = not earlier or earlier[-1][1] != digest
        self.past = [*earlier, [step, digest]] if is_new else earlier

    def rehearse(self, env: TransformedEnv, steps: int, fit: Fit | None) -> None:
        """Try the planned edits on a copy, so that a bad one fails now and not hours later.

        Args:
            fit: What the networks need, unless they will be refitted.
        """
        copy_of = without_statistics if fit is None else Compose.clone  # A refit renews misfits.
        chain = copy_of(env.transform) if self.planned else Compose()
        for step, config in self.planned.items():
            try:
                if step >= steps:
                    raise ValueError(f"The run ends before that, after {steps} steps.")
                change_chain(chain, config)
                specs = chain.transform_specs(env.base_env.specs)
                if fit is not None:
                    fit.check(specs)
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"The chain for step {step} cannot be used. {error}") from error


@contextlib.contextmanager
def undone_if_raising(env: TransformedEnv) -> Iterator[None]:
    """Put the chain of ``env`` back, also where no refit does."""
    core = chain_core_of(env)
    undo = Undo([core])
    try:
        yield
    except BaseException:
        undo.restore()
        core.note_edit()
        raise
