"""Transforms, and chains of them that run on live envs and on recorded data."""

from pipeline.transforms.actions import ActionClip, ActionDiscretizer, ActionMask, ActionScaling
from pipeline.transforms.base import Transform
from pipeline.transforms.casting import (
    DeviceCastTransform,
    DoubleToFloat,
    DTypeCastTransform,
    Embed,
    OneHotEncode,
)
from pipeline.transforms.compose import Compose
from pipeline.transforms.config import (
    from_config,
    register_built_ins,
    register_transform,
    to_config,
)
from pipeline.transforms.endings import (
    RandomTruncationTransform,
    ReplaceNonFinite,
    TerminateTransform,
)
from pipeline.transforms.episodes import InitTracker, StepCounter, TensorDictPrimer
from pipeline.transforms.history import CatFrames, LastAction, TimeMaxPool
from pipeline.transforms.images import CenterCrop, Crop, GrayScale, Resize, ToTensorImage
from pipeline.transforms.imperfections import ActionSmoothing, AddNoise, Delay, StickyAction
from pipeline.transforms.normalization import RewardNorm, VecNorm
from pipeline.transforms.reward_terms import LineariseRewards
from pipeline.transforms.rewards import RewardClipping, RewardScaling, RewardSum, TargetReturn
from pipeline.transforms.selection import (
    CatTensors,
    ExcludeTransform,
    RenameTransform,
    SelectTransform,
)
from pipeline.transforms.shapes import (
    FlattenObservation,
    PermuteTransform,
    SqueezeTransform,
    UnsqueezeTransform,
)
from pipeline.transforms.statistics import Statistics
from pipeline.transforms.tensor import TensorTransform
from pipeline.transforms.training_only import TrainingOnly
from pipeline.transforms.values import (
    ClipTransform,
    FiniteTensorDictCheck,
    ModuleTransform,
    ObservationNorm,
    SignTransform,
    UnaryTransform,
)

Exclude, Rename, Select = ExcludeTransform, RenameTransform, SelectTransform

__all__ = [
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
    "LastAction",
    "LineariseRewards",
    "ModuleTransform",
    "ObservationNorm",
    "OneHotEncode",
    "PermuteTransform",
    "RandomTruncationTransform",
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
