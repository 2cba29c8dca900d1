"""What a policy from another library knows of the env and the chain that it was trained behind."""

from __future__ import annotations

from collections import Counter

from torch import nn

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
        self.simulator_specs, self._kinds = simulator_specs, _kinds_in(chain)

    def check_is_behind(self, chain: Transform, specs: FrameSpecs) -> None:
        """Raise if the simulator differs, or if a transform is missing or is there twice."""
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


def _kinds_in(chain: Transform) -> Counter[str]:
    return Counter(type(leaf).__name__ for leaf in leaves_of(chain))
