"""The edits that a run plans for its chain, and the record of the chains that it has had."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pipeline.envs import TransformedEnv
from pipeline.specs import FrameSpecs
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
        """Make the edits that are due, and say what each changed."""
        for at in [at for at in self.planned if at <= step]:
            yield change_chain(chain, self.planned.pop(at))

    def note(self, chain: Compose, step: int) -> None:
        """Add the chain to the record if it has changed."""
        digest = chain_digest(chain_to_config(chain))
        earlier = [entry for entry in self.past if entry[0] < step]
        is_new = not earlier or earlier[-1][1] != digest
        self.past = [*earlier, [step, digest]] if is_new else earlier

    def rehearse(
        self, env: TransformedEnv, steps: int, check: Callable[[FrameSpecs], None], refits: bool
    ) -> None:
        """Try the planned edits on a copy, so that a bad one fails now and not hours later."""
        copy_of = without_statistics if refits else Compose.clone  # A refit renews misfits.
        chain = copy_of(env.transform) if self.planned else Compose()
        for step, config in self.planned.items():
            try:
                if step >= steps:
                    raise ValueError(f"The run ends before that, after {steps} steps.")
                change_chain(chain, config)
                check(chain.transform_specs(env.base_env.specs))
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"The chain for step {step} cannot be used. {error}") from error
