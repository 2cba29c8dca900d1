"""What a policy from another library knows of the env and the chain that it was trained behind."""

from __future__ import annotations

from collections import Counter

from torch import nn

from pipeline.engine.plan import resolve
from pipeline.engine.recorded.checks import check_has_learned
from pipeline.specs import FrameSpecs
from pipeline.transforms import Transform
from pipeline.transforms.base import leaves_of


class Imported(nn.Module):
    """It comes apart from its chain, and another would often give it inputs of the right shape.

    Attributes:
        simulator_specs: Those under the chain.
    """

    def __init__(self, simulator_specs: FrameSpecs, chain: Transform) -> None:
        super().__init__()
        check_has_learned(resolve(chain, simulator_specs), ())
        self.simulator_specs = simulator_specs
        self._kinds, self._statistics = _kinds_in(chain), _statistics_in(chain)

    def check_is_behind(self, chain: Transform, specs: FrameSpecs) -> None:
        """Raise for another simulator, other statistics, or a transform too few or too many."""
        own, kinds = self.simulator_specs, _kinds_in(chain)
        for key in (*own.observation_keys, *own.action_keys):
            if key in specs and specs[key] != own[key]:
                raise ValueError(
                    f"The policy was trained on a simulator whose {key!r} is {own[key]}, but this "
                    f"one has {specs[key]}. Give it the same Gymnasium wrappers."
                )
        for kind, count in self._kinds.items():
            if kinds[kind] != count:
                raise ValueError(
                    f"The policy was trained behind {count} {kind}, but this chain has "
                    f"{kinds[kind]}. Put the chain that came with it around an env that has none."
                )
        if _statistics_in(chain) != self._statistics:
            raise ValueError(
                "The chain has other statistics than when the policy was taken from its learner. "
                "Use the chain that came with it, or take the policy again."
            )


def _kinds_in(chain: Transform) -> Counter[str]:
    return Counter(type(leaf).__name__ for leaf in leaves_of(chain))


def _statistics_in(chain: Transform) -> list[list[float]]:
    entries = chain.state_dict().items()
    return [x.flatten().tolist() for name, x in entries if "statistics" in name.split(".")]
