"""Runs of earlier releases keep the networks that they were built with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import pipeline.transforms as T
from pipeline.train import Trainer, export_policy, load_policy
from pipeline.train.runs.old_checkpoints import UPGRADES
from pipeline.train.runs.saved_chains import entry_of
from pipeline.transforms.saved import config as chain_config
from tests.train import worlds  # noqa: F401 - registers the envs

FIXTURES = Path(__file__).parent / "fixtures"
RUNS = ["images_v1", "groups_v1", "mask_v1", "run_v3", "run_v4", "run_v5"]


def played(name):
    """Return the observations that the run's own release was shown, and its actions."""
    arrays = dict(np.load(FIXTURES / name / "played.npz"))
    actions = arrays.pop("action")
    rows = [{key: values[t] for key, values in arrays.items()} for t in range(len(actions))]
    return [row.get("observation", row) for row in rows], actions


@pytest.mark.parametrize("name", RUNS)
def test_it_acts_as_it_did_also_after_being_saved_anew(name, tmp_path):
    run, (observations, actions) = shutil.copytree(FIXTURES / name, tmp_path / "run"), played(name)
    for _ in range(2):
        policy = load_policy(run)
        np.testing.assert_allclose([policy.act(x) for x in observations], actions, atol=1e-5)
        with Trainer.resume(run) as trainer:
            trainer.save()


@pytest.mark.parametrize("name", RUNS[:3])
def test_its_export_takes_the_inputs_that_it_took(name, tmp_path):
    export_policy(FIXTURES / name, tmp_path / "policy.pt2")
    step = torch.export.load(tmp_path / "policy.pt2").module()
    for observation, action in zip(*played(name)):
        parts = observation if isinstance(observation, dict) else {"": observation}
        inputs = {f"observation.{n}".rstrip("."): torch.tensor(parts[n]) for n in sorted(parts)}
        outputs = step(inputs | {"is_first": torch.tensor(True)})
        np.testing.assert_allclose(outputs["action"], action, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_on(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    for steps in 96, 128:
        with Trainer.resume(run, steps=steps) as trainer:
            assert trainer.train()["step"] == steps


def test_version_4_gives_its_simulators_their_values_and_statistics(tmp_path):
    with Trainer.resume(shutil.copytree(FIXTURES / "run_v4", tmp_path / "run")) as trainer:
        assert trainer.env.get_attr("gamma") == [0.5, 0.25]
        assert [round(each.count) for each in trainer.env.get_attr("return_rms")] == [32, 32]
        assert trainer.env.transform[0].table.equal(torch.linspace(-1, 1, 1500).reshape(500, 3))


def test_a_class_of_ones_own_that_had_a_built_ins_name_is_found_once_it_is_renamed(monkeypatch):
    monkeypatch.setattr(chain_config, "_registered", {})

    class Stretch(T.TensorTransform):
        def __init__(self, steps):
            super().__init__()
            self.steps = steps

    earlier, renamed = (type(name, (Stretch,), {}) for name in ("Delay", "OwnDelay"))
    with pytest.raises(ValueError, match="Rename the class.*look for OwnDelay"):
        T.register_transform(earlier)
    with safe_open(FIXTURES / "run_v4" / "checkpoint.safetensors", "pt") as file:
        run = json.loads(file.metadata()["run"])
    run["chain"]["transforms"] = [{"type": "Delay", "steps": 2}]
    chain = UPGRADES[3](run | {"own_types": ["Delay"]})["chain"]
    with pytest.raises(ValueError, match="OwnDelay"):
        T.from_config(chain)
    T.register_transform(renamed)
    loaded = T.from_config(chain)
    assert type(loaded[0]) is renamed
    loaded.load_state_dict(T.Compose(earlier(2)).state_dict())


def test_a_member_that_no_file_can_hold_has_the_name_that_version_3_gave_it():
    members = type("Mine", (T.VecNorm,), {})(eps=0.5), T.UnaryTransform(["reward"], fn=torch.tanh)
    names = ["Mine(eps=0.5)", "UnaryTransform(in_keys=('reward',), fn='tanh')"]
    assert [entry_of(member)["name"] for member in members] == names
