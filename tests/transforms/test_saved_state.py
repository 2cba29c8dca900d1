import io
import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import (
    CatFrames,
    Compose,
    ModuleTransform,
    ObservationNorm,
    RewardNorm,
    VecNorm,
)
from tests.toys import Counting

KEY = "observation"


def header(fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def version_one():
    """Return a state dict that every later release has to load. Its file never changes."""
    entries = json.loads((Path(__file__).parent / "state_v1.json").read_text())
    return {
        name: header(value) if isinstance(value, dict) else torch.tensor(value, dtype=torch.float64)
        for name, value in entries.items()
    }


def trained(*transforms, base=None):
    env = TransformedEnv(base or Counting(), Compose(*transforms))
    env.rollout(2)
    return env


def snapshot(chain):
    return {name: value.clone() for name, value in chain.state_dict().items()}


def test_format_version_one_loads_before_the_first_reset():
    env = TransformedEnv(Counting(), Compose(VecNorm(KEY), ObservationNorm(0, 1)).freeze())
    env.transform.load_state_dict(version_one())
    assert env.reset()[KEY].item() == pytest.approx((1 - 5) / 2 * 10 + 1)


def test_a_state_dict_loads_without_running_pickled_code():
    file = io.BytesIO()
    torch.save(trained(VecNorm(), CatFrames(2, -1)).transform.state_dict(), file)
    file.seek(0)
    chain = Compose(VecNorm(), CatFrames(2, -1))
    chain.load_state_dict(torch.load(file, weights_only=True))
    assert chain[0].loc[KEY].item() == 2


def test_saved_statistics_do_not_follow_later_learning():
    env = trained(norm := VecNorm())
    state = env.transform.state_dict()
    env.rollout(2)
    env.transform.load_state_dict(state)
    assert (norm.statistics.count(KEY), norm.loc[KEY].item()) == (3, 2)


def test_loading_reaches_shared_copies_and_can_empty_them():
    env = trained(VecNorm())
    twin = env.transform[0].shared_copy()
    env.transform.load_state_dict(Compose(VecNorm()).state_dict())
    assert twin.statistics.count(KEY) == 0


def test_a_running_env_uses_loaded_buffers_and_parameters_at_once():
    def chain(value):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.constant_(layer.weight, value)
        return Compose(ObservationNorm(value, 1), ModuleTransform(layer))

    env = TransformedEnv(Counting(), chain(1))
    env.reset()
    env.transform.load_state_dict(chain(3).state_dict())
    assert env.observe()[KEY].item() == (1 + 3) * 3


def test_a_chain_inside_another_module_is_saved_with_it():
    model = nn.ModuleDict({"chain": trained(VecNorm()).transform})
    other = nn.ModuleDict({"chain": Compose(VecNorm())})
    other.load_state_dict(model.state_dict())
    assert other["chain"][0].loc[KEY].item() == 2


@pytest.mark.parametrize(
    "source",
    [
        lambda: trained(RewardNorm(), VecNorm(KEY)),
        lambda: trained(VecNorm(KEY)),
        lambda: trained(VecNorm(KEY), RewardNorm(), CatFrames(2, -1)),
        lambda: trained(VecNorm(KEY), Compose(RewardNorm())),
        lambda: trained(VecNorm(KEY), RewardNorm(in_keys=KEY)),
        lambda: trained(VecNorm(KEY), RewardNorm(), base=GymEnv("CartPole-v1")),
    ],
    ids=["order", "shorter", "longer", "nesting", "keys", "shapes"],
)
def test_a_state_dict_from_another_chain_loads_nothing(source):
    env = trained(VecNorm(KEY), RewardNorm(), base=Counting(offset=50))
    before = snapshot(env.transform)
    with pytest.raises(ValueError, match="from another chain"):
        env.transform.load_state_dict(source().transform.state_dict())
    torch.testing.assert_close(snapshot(env.transform), before)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("1._header", header({"version": 3}), "format version 3"),
        ("1._header", torch.zeros(3), "damaged"),
        ("0.statistics.0.mean", torch.tensor([math.nan]), "damaged"),
        ("0.statistics.0.m2", torch.tensor([-1.0]), "damaged"),
        ("0.statistics.0.count", None, "damaged"),
        ("1.scale", None, "lacks"),
        ("1.scale", torch.ones(3), "shape"),
        ("1.other", torch.ones(1), "in excess"),
    ],
)
def test_a_damaged_state_dict_loads_nothing(name, value, message):
    env = trained(VecNorm(KEY), ObservationNorm(0, 1))
    before = snapshot(env.transform)
    state = {k: v for k, v in (version_one() | {name: value}).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        env.transform.load_state_dict(state)
    torch.testing.assert_close(snapshot(env.transform), before)


def test_a_scale_that_multiplies_is_not_loaded_as_one_that_divides():
    dividing = ObservationNorm(0.0, 3.0, standard_normal=True)
    with pytest.raises(ValueError, match="another chain.*standard_normal"):
        dividing.load_state_dict(ObservationNorm(0.0, 2.0).state_dict())
    assert dividing.scale == 3
