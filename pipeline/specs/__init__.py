"""Immutable descriptions of the shapes, dtypes and bounds of data."""

from pipeline.specs.composite import Composite
from pipeline.specs.discrete import Binary, Categorical, MultiCategorical, OneHot
from pipeline.specs.frame import FrameSpecs
from pipeline.specs.spec import Bounded, TensorSpec, Unbounded

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "FrameSpecs",
    "MultiCategorical",
    "OneHot",
    "TensorSpec",
    "Unbounded",
]
