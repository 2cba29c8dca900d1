import json
import math
import sys
from pathlib import Path

import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.specs import Bounded, Unbounded
from pipeline.train.chain_changes import change_chain
from pipeline.train.chain_files import read_chain
from pipeline.transforms import from_config, register_transform, to_config
from tests.toys import assert_same

FIXTURES = Path(__file__).parent / "fixtures"
KEY = ("some", "obs")
PIXELS = {"in_keys": ["pixels"]}

BUILT_IN = [
    T.ActionClip(),
    T.ActionDiscretizer([3], out_action_key=("a", "b"), sampling="low"),
    T.ActionMask(mask_key=KEY),
    T.ActionScaling(loc=torch.tensor([0.5]), scale=2.0),
    T.CatFrames(3, -1, [KEY], ["stacked"], "constant", -1.5),
    T.CatTensors(["a", KEY], ("x", "y"), del_keys=False, sort=False),
    T.CenterCrop(4, 5, **PIXELS),
    T.ClipTransform(["a"], low=-math.inf, high=torch.tensor([1.0, math.inf])),
    T.Crop(4, top=1),
    T.DTypeCastTransform(torch.uint8, torch.float16),
    T.DeviceCastTransform("cpu"),
    T.DoubleToFloat(in_keys_inv=["action"]),
    T.Embed(torch.eye(3) / 3),
    T.Exclude("a", KEY),
    T.FiniteTensorDictCheck(),
    T.FlattenObservation(-3, -2),
    T.GrayScale(**PIXELS),
    T.InitTracker(KEY),
    T.LastAction(),
    T.ObservationNorm([0.1, 0.2], 3, standard_normal=True, clip=5, dtype=torch.float32),
    T.OneHotEncode(num_classes=4, dtype=torch.int64),
    T.PermuteTransform((-1, -2)),
    T.Rename(["a"], [KEY], create_copy=True),
    T.Resize(4, 6, "nearest"),
    T.RewardClipping(clamp_max=2),
    T.RewardNorm(0.9, clip=3.0, decay=0.5),
    T.RewardScaling(1.0, 2.0),
    T.RewardSum(),
    T.Select(KEY),
    T.SignTransform(["reward"]),
    T.SqueezeTransform(-2),
    T.StepCounter(7, step_count_key=KEY),
    T.TensorDictPrimer({KEY: Bounded(-1, 2, (2,)), "h": Unbounded(3)}, default_value=1),
    T.TimeMaxPool(T=3),
    T.ToTensorImage(unsqueeze=True, dtype=torch.float64),
    T.UnsqueezeTransform(-1),
    T.VecNorm(["a", "b"], eps=1e-3),
]


@register_transform
class Offset(T.TensorTransform):
    def __init__(self, amounts: tuple[float, ...], in_keys=None):
        super().__init__(in_keys)
        self.amounts = amounts

    def transform_tensor(self, x):
        return x + sum(self.amounts)


def through_json(chain):
    return from_config(json.loads(json.dumps(to_config(chain), allow_nan=False)))


@pytest.mark.parametrize("transform", BUILT_IN, ids=lambda t: type(t).__name__)
def test_a_built_in_transform_comes_back_with_every_attribute(transform):
    (copy,) = through_json(transform)
    assert type(copy) is type(transform)
    ours, theirs = (
        {n: v for n, v in vars(t).items() if n[0] != "_" or n in ("_declared", "_buffers")}
        for t in (copy, transform)
    )
    if transform.statistics is not None:
        assert ours.pop("statistics") is not theirs.pop("statistics")
        assert copy.decay == transform.decay
    assert repr(ours) == repr(theirs) or ours == theirs
    assert repr(copy) == repr(transform)
    torch.testing.assert_close(copy.state_dict(), transform.state_dict(), rtol=0, atol=0)


def test_a_nested_and_partly_frozen_chain_gives_the_same_rollout():
    chain = T.Compose(T.Compose(T.VecNorm().freeze(), Offset((1.0, 2.0))), T.VecNorm(clip=1))
    rollouts = []
    for each in chain, through_json(chain):
        env = TransformedEnv(GymEnv("CartPole-v1"), each)
        env.set_seed(0)
        rollouts.append(env.rollout(8))
    assert_same(*rollouts)
    assert each[0][1].amounts == (1.0, 2.0)


def test_default_keys_stay_open_after_the_chain_has_run():
    env = TransformedEnv(GymEnv("CartPole-v1"), T.VecNorm())
    env.reset()
    assert to_config(env.transform) == {"version": 3, "transforms": [{"type": "VecNorm"}]}


def test_a_version_1_file_loads():
    rename, norm, frames, cast, clip = read_chain(FIXTURES / "chain_v1.json")
    assert (rename.out_keys, norm.frozen, norm.clip) == ([KEY], True, 5.0)
    assert (frames.N, frames.padding, cast.dtype_out) == (2, "constant", torch.float64)
    assert (clip.low, clip.high.tolist()) == (-math.inf, [1.0, 2.0])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "CatFrame"}, "position 0. The nearest valid name is 'CatFrames'"),
        ({"type": "VecNorm", "inkeys": ["a"]}, "nearest valid name is 'in_keys'"),
        ({"type": "CatFrames", "n": 4, "dim": -1}, "nearest valid name is 'N'"),
        ({"type": "CatFrames", "N": 4}, "needs the argument 'dim'"),
        ({"type": "CatFrames", "N": 0, "dim": -1}, "N must be at least 1"),
        ({"type": "CatFrames", "N": True, "dim": -1}, "expected int, but got True"),
        ({"type": "CatTensors", "sort": "false"}, "expected bool, but got 'false'"),
        ({"type": "VecNorm", "frozen": "no"}, "expected bool"),
        ({"type": "VecNorm", "clip": "10"}, "Bad 'clip'"),
        ({"type": "VecNorm", "in_keys": [3]}, "A key is"),
        ({"type": "Embed", "table": {"$pickle": "x"}}, "the tags are"),
        ({"type": "UnaryTransform", "fn": "os.system"}, "must be callable"),
        (
            {"type": "Compose", "transforms": [{"N": 4}]},
            'position 0.0 must be an object with a "type"',
        ),
    ],
)
def test_a_bad_entry_is_refused_by_name(entry, message):
    with pytest.raises(ValueError, match=message):
        from_config([entry])


def test_loading_never_imports_what_a_file_names():
    with pytest.raises(ValueError, match="Unknown transform"):
        from_config([{"type": "this.s"}])
    assert "this" not in sys.modules


def test_a_newer_version_is_refused():
    with pytest.raises(ValueError, match="version 9.*Upgrade"):
        from_config({"version": 9, "steps": []})


class Unregistered(T.VecNorm):
    pass


@register_transform
class Doubling(Offset):
    def __init__(self, amounts: tuple[float, ...]):
        super().__init__(amounts * 2)


@pytest.mark.parametrize(
    "member", [lambda data: data, T.UnaryTransform(fn=abs), Unregistered(), Doubling((1.0,))]
)
def test_what_would_not_come_back_is_refused_when_saving(member):
    with pytest.raises(TypeError, match="at position 1 cannot be saved.*register_transform"):
        to_config(T.Compose(T.VecNorm(), member))


def test_a_built_in_name_cannot_be_taken_over():
    with pytest.raises(ValueError, match="VecNorm is taken"):
        register_transform(type("VecNorm", (T.Transform,), {}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(tmp_path, encoding):
    (file := tmp_path / "c.json").write_text('[{"type": "Exclude",\r\n"keys": "é"}]', encoding)
    assert read_chain(file)[0].keys == ["é"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"type": "VecNorm", "clip": 1, "clip": 2}]', "'clip' twice"),
        ('[{"type": "VecNorm", "clip": NaN}]', "NaN is not JSON"),
        ('[\n{"type": "VecNorm"},]', "not valid JSON.*line 2"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, text, message):
    (file := tmp_path / "c.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_chain(file)


def test_changing_to_a_config_keeps_the_transforms_that_stay():
    chain = T.Compose(norm := T.VecNorm(), T.RewardClipping(-1, 1))
    change = change_chain(chain, to_config(T.Compose(T.SignTransform("reward"), T.VecNorm())))
    assert chain[1] is norm
    assert change == (
        "swapped RewardClipping(clamp_min=-1, clamp_max=1, in_keys=['reward']) "
        "for SignTransform(in_keys=['reward'])"
    )
