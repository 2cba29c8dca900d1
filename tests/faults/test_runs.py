"""A run's folder, its values and its messages."""

import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from pipeline import transforms as T
from pipeline.train import TrainConfig, Trainer, main, plot_runs, read_metrics
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.plotting import group_runs
from tests.toys import Counting

FIXTURES = Path(__file__).parents[1] / "train" / "fixtures"
SMALL = {"envs": 2, "rollout_steps": 8, "epochs": 1, "hidden_sizes": (2,)}
KWARGS = {"bonus": {0: 100, 1.5: (1, [2]), None: "$x"}, "limit": -math.inf, "raw": {"$float": "1"}}


class Configured(Counting):
    def __init__(self, bug=False, **settings):
        super().__init__()
        self.bug, self.settings = bug, settings

    def step(self, action):
        return super().step(int("a bug") if self.bug else action)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = EnvSpec("Configured-v0", Configured, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)


def train(folder, callback=None, transform=None, env_id="CartPole-v1", steps=32, **options):
    config = TrainConfig(env_id, steps=steps, out=folder, **SMALL, **options)
    with Trainer(config, transform=transform) as trainer:
        trainer.train(callback)
    return folder


def test_a_second_trainer_exits_with_1_and_a_killed_one_leaves_no_lock(tmp_path, capsys):
    resume = ["train", "--resume", str(train(tmp_path)), "--steps"]
    command = [sys.executable, "-m", "pipeline", *resume, "100000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert any(line.startswith("step ") for line in first.stdout)
            assert main([*resume, "100000000"]) == 1
        finally:
            first.send_signal(signal.SIGKILL)
    assert "Another trainer is running" in capsys.readouterr().err
    assert main([*resume, str(Checkpoint.load(tmp_path).run["step"] + 16)]) == 0


def test_a_slower_trainer_never_overwrites_a_newer_checkpoint(tmp_path):
    slow, quick = (Trainer.resume(folder, steps=64) for folder in [train(tmp_path)] * 2)
    quick.train()
    for write in slow.save, slow.train:
        with pytest.raises(FileExistsError, match="Another trainer has saved"):
            write()
    assert Checkpoint.load(tmp_path).run["step"] == read_metrics(tmp_path)[-1]["step"] == 64


def test_env_kwargs_come_back_as_they_were(tmp_path):
    train(tmp_path, env_id="Configured-v0", env_kwargs=KWARGS | {"gap": math.nan})
    settings = Trainer.resume(tmp_path).env.get_attr("settings")[0]
    assert math.isnan(settings.pop("gap")) and repr(settings) == repr(KWARGS)
    with pytest.raises(TypeError, match="JSON can hold"):
        train(tmp_path / "other", env_id="Configured-v0", env_kwargs={"kinds": {1, 2}})


@T.register_transform
class Lookup(T.Transform):
    def __init__(self, table, size: tuple[int, int] = (1, 1)):
        super().__init__([], [])
        self.table, self.size = table, size


def test_a_transforms_arguments_come_back_as_they_were():
    table = {(0, (1, 2)): (3, [4]), math.inf: 5}
    config = json.loads(json.dumps(T.to_config(Lookup(table, (2, 3)))))
    assert config == json.loads((FIXTURES / "chain_v2.json").read_text()) | {"version": 3}
    loaded = T.from_config(config)[0]
    assert (repr(loaded.table), loaded.size) == (repr(table), (2, 3))
    assert T.to_config(Lookup([1], (2, 3)))["transforms"][0]["size"] == [2, 3]


def test_a_version_2_checkpoint_resumes(tmp_path):
    shutil.copytree(FIXTURES / "run_v2", tmp_path, dirs_exist_ok=True)
    with Trainer.resume(tmp_path, steps=48) as trainer:
        assert trainer.env.get_attr("settings")[0] == KWARGS
        assert trainer.train()["step"] == 48


def test_runs_are_seeds_of_each_other_only_if_all_their_chains_agree(tmp_path):
    def swap(trainer):
        trainer.env.transform[0].clip = 5.0

    runs = [
        train(tmp_path / name, callback, T.VecNorm(clip=clip), seed=seed)
        for seed, (name, callback, clip) in enumerate(
            [("a", swap, 1.0), ("b", swap, 1.0), ("c", None, 5.0), ("d", swap, 5.0)]
        )
    ]
    assert [group.label for group in group_runs(runs)] == [
        "CartPole-v1, a (2 runs)",
        "CartPole-v1, c (2 runs)",
    ]


def test_a_folders_name_stays_text_in_a_plot(tmp_path):
    import matplotlib

    names = ["lr_$1_$2", r"$\frac$"]
    runs = [train(tmp_path / name, gamma=0.5 + index / 4) for index, name in enumerate(names)]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_runs(runs, tmp_path / "curves.svg")
    assert all(f"{name}</text>" in (tmp_path / "curves.svg").read_text() for name in names)


@pytest.mark.parametrize("entry", ['"step": "16"', '"step": 1.5', '"step": 16, "mean_return": []'])
def test_a_metric_of_the_wrong_type_names_its_line(tmp_path, capsys, entry):
    file = train(tmp_path) / "metrics.jsonl"
    file.write_text(f'{{"version": 1, {entry}}}\n' + file.read_text())
    assert main(["plot", str(tmp_path), "--out", str(tmp_path / "curves.png")]) == 1
    assert main(["train", "--resume", str(tmp_path), "--steps", "48"]) == 1
    assert capsys.readouterr().err.count("Line 1 of") == 2


def test_bad_options_give_one_line(tmp_path, capsys):
    (chain := tmp_path / "chain.json").write_text(
        '[{"type": "DeviceCastTransform", "device": "xpu:7"}]'
    )
    for command in ["train", "--out", str(tmp_path / "run")], ["inspect"]:
        for words, reason in (
            (["--env-kwargs", '{"num_envs": 3}'], "num_envs"),
            (["--chain", str(chain)], "xpu:7"),
        ):
            assert main([*command, "CartPole-v1", *words]) == 1
            error = capsys.readouterr().err
            assert reason in error and error.count("\n") == 1 and "--traceback" not in error


def test_a_bug_in_an_env_points_to_the_traceback(capsys):
    words = ["inspect", "Configured-v0", "--env-kwargs", '{"bug": true}']
    assert main(words) == 1
    error = capsys.readouterr().err
    assert "a bug" in error and "Add --traceback" in error and "Traceback" not in error
    assert main([*words, "--traceback"]) == 1
    assert 'int("a bug")' in capsys.readouterr().err
