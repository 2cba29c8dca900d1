"""A warning about networks that would train without an error, but not as was meant."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def warn_of_unsteady_layers(actor: Any) -> None:
    """PPO compares two passes over one sample, which only learning may make differ."""
    for layer in actor.modules():
        is_unsteady = isinstance(layer, _BATCH_NORM) or (isinstance(layer, _DROPOUT) and layer.p)
        if is_unsteady and layer.training:
            warnings.warn(
                f"The actor has a {type(layer).__name__} in training mode, so the same input gives "
                "other probabilities each time, and PPO's ratios are wrong. Leave it out, or "
                "return actor.eval().",
                stacklevel=5,
            )
            return
