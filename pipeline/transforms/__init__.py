"""Transforms, and chains of them that run on live envs and on recorded data."""

from pipeline.engine.statistics import Statistics
from pipeline.keys import Keys
from pipeline.transforms.base import Transform
from pipeline.transforms.catalogue.actions import (
    ActionClip,
    ActionDiscretizer,
    ActionMask,
    ActionScaling,
)
from pipeline.transforms.catalogue.actions import ShownMask as ShownMask  # For pickles.
from pipeline.transforms.catalogue.casting import (
    DeviceCastTransform,
    DoubleToFloat,
    DTypeCastTransform,
    Embed,
    OneHotEncode,
)
from pipeline.transforms.catalogue.chunks import ActionChunk
from pipeline.transforms.catalogue.endings import (
    RandomTruncationTransform,
    ReplaceNonFinite,
    TerminateTransform,
)
from pipeline.transforms.catalogue.episodes import InitTracker, StepCounter, TensorDictPrimer
from pipeline.transforms.catalogue.history import CatFrames, LastAction, TimeMaxPool
from pipeline.transforms.catalogue.images import (
    CenterCrop,
    Crop,
    GrayScale,
    RandomCrop,
    Resize,
    ToTensorImage,
)
from pipeline.transforms.catalogue.imperfections import (
    ActionSmoothing,
    AddNoise,
    Delay,
    StickyAction,
)
from pipeline.transforms.catalogue.normalization import RewardNorm, VecNorm
from pipeline.transforms.catalogue.ranges import RangeNorm
from pipeline.transforms.catalogue.reward_terms import LineariseRewards
from pipeline.transforms.catalogue.rewards import (
    RewardClipping,
    RewardScaling,
    RewardSum,
    TargetReturn,
)
from pipeline.transforms.catalogue.selection import (
    CatTensors,
    ExcludeTransform,
    RenameTransform,
    SelectTransform,
)
from pipeline.transforms.catalogue.shapes import (
    FlattenObservation,
    PermuteTransform,
    SqueezeTransform,
    UnsqueezeTransform,
)
from pipeline.transforms.catalogue.training_only import TrainingOnly
from pipeline.transforms.catalogue.values import (
    ClipTransform,
    FiniteTensorDictCheck,
    ModuleTransform,
    ObservationNorm,
    SignTransform,
    UnaryTransform,
)
from pipeline.transforms.compose import Compose
from pipeline.transforms.function import FunctionTransform as FunctionTransform  # For pickles.
from pipeline.transforms.saved.config import (
    from_config,
    register_built_ins,
    register_transform,
    to_config,
)
from pipeline.transforms.saved.old_releases import add_old_modules
from pipeline.transforms.tensor import TensorTransform

Exclude, Rename, Select = ExcludeTransform, RenameTransform, SelectTransform

__all__ = [
    "ActionChunk",
    "ActionClip",
    "ActionDiscretizer",
    "ActionMask",
    "ActionScaling",
    "ActionSmoothing",
    "AddNoise",
    "CatFrames",
    "CatTensors",
    "CenterCrop",
    "ClipTransform",
    "Compose",
    "Crop",
    "DTypeCastTransform",
    "Delay",
    "DeviceCastTransform",
    "DoubleToFloat",
    "Embed",
    "Exclude",
    "ExcludeTransform",
    "FiniteTensorDictCheck",
    "FlattenObservation",
    "GrayScale",
    "InitTracker",
    "Keys",
    "LastAction",
    "LineariseRewards",
    "ModuleTransform",
    "ObservationNorm",
    "OneHotEncode",
    "PermuteTransform",
    "RandomCrop",
    "RandomTruncationTransform",
    "RangeNorm",
    "Rename",
    "RenameTransform",
    "ReplaceNonFinite",
    "Resize",
    "RewardClipping",
    "RewardNorm",
    "RewardScaling",
    "RewardSum",
    "Select",
    "SelectTransform",
    "SignTransform",
    "SqueezeTransform",
    "Statistics",
    "StepCounter",
    "StickyAction",
    "TargetReturn",
    "TensorDictPrimer",
    "TensorTransform",
    "TerminateTransform",
    "TimeMaxPool",
    "ToTensorImage",
    "TrainingOnly",
    "Transform",
    "UnaryTransform",
    "UnsqueezeTransform",
    "VecNorm",
    "from_config",
    "register_transform",
    "to_config",
]

register_built_ins({name: globals()[name] for name in __all__})
add_old_modules({name: value for name, value in globals().items() if isinstance(value, type)})
