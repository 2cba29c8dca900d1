"""Registers the transforms that the chains in this folder name.

pipeline train --resume RUN --import examples.edits --chain examples/edits/symlog.json
"""

from pipeline.transforms import TensorTransform, register_transform


@register_transform
class FirstElements(TensorTransform):
    """Keeps the positions of an observation that ends with the velocities."""

    arrays = True

    def __init__(self, count: int, in_keys=None):
        super().__init__(in_keys)
        self.count = count

    def transform_tensor(self, x):
        return x[..., : self.count]


@register_transform
class Symlog(TensorTransform):
    def transform_tensor(self, x):
        return x.sign() * x.abs().log1p()
