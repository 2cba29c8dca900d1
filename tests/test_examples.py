"""The examples about envs and PPO. The others are tested beside the parts that they show."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def output_of(capsys, monkeypatch):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *words])
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_wrapping_an_env_replays_what_it_recorded(output_of):
    assert "Offline equals online: True" in output_of("wrap_an_env.py")


def test_swapping_transforms_keeps_the_episode_going(output_of):
    shown = re.findall(r"step +(\d+), observation \((\d+),\)", output_of("swap_transforms.py"))
    assert shown == [("3", "12"), ("6", "6"), ("9", "3"), ("12", "3")]


def test_the_ppo_example_solves_cartpole_across_a_swap(output_of):
    out = output_of("ppo_cartpole.py")
    assert "Swapped CatFrames" in out
    assert float(re.search(r"Reached a mean return of ([\d.]+) ", out)[1]) >= 475


@pytest.mark.slow
def test_the_tensor_example_swings_the_pendulums_up_across_a_swap(output_of):
    out = output_of("tensor_ppo.py")
    lines = re.findall(r"return +(-[\d.]+)  explained variance +([-\d.]+)", out)
    (first_return, first_explained), (last_return, last_explained) = lines[0], lines[-1]
    assert "Swapped CatFrames" in out
    assert float(first_return) < -1000 and float(last_return) >= -250
    assert float(first_explained) < 0.9 < float(last_explained)


@pytest.mark.slow
def test_the_recurrent_example_balances_without_velocities_and_exports(output_of, tmp_path):
    out = output_of("recurrent_ppo.py", "--out", str(tmp_path / "policy.pt2"))
    assert float(re.search(r"Reached a mean return of (\d+)", out)[1]) >= 200
    assert "observation is_first state.0" in out and (tmp_path / "policy.pt2").exists()


@pytest.mark.slow
def test_the_sim_to_real_example_deploys_a_file_that_acts_as_load_policy_does(output_of):
    out = output_of("sim_to_real.py")
    assert float(re.search(r"Return of the ONNX file: (\S+)", out)[1]) >= -300
    assert float(re.search(r"by at most (\S+)", out)[1]) < 1e-4


@pytest.mark.slow
def test_the_cloning_example_gets_the_teachers_return_from_its_files(output_of, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "")  # So that the example's value is undone.
    out = output_of("clone_hopper.py", "--teacher-steps", "20000", "--episodes", "20")
    shares = [float(share) for share in re.findall(r"or ([\d.]+)%", out)]
    assert len(shares) == 2 and min(shares) >= 90


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"), [("sb3_sac.py", -250), ("sb3_her.py", 100), ("rsl_rl_ppo.py", -600)]
)
def test_another_learner_learns_behind_a_chain(name, least, output_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert float(re.search(r"Return: (\S+)", output_of(name))[1]) >= least
