"""Edits that no fold can follow. A policy that follows the wave has a return of 25."""

import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import nn as tdnn
from torch import nn

import pipeline.transforms as T
from pipeline.envs import SerialEnv, TensorEnv
from pipeline.specs.masks import is_continuous
from pipeline.train import Trainer, evaluate, load_policy, plot_runs, read_metrics
from pipeline.train.runs.checkpoints import Checkpoint
from tests.tensor_toys import Counters
from tests.toys import Counting, Opaque
from tests.train.test_edits_in_runs import Relative, at, chain_file, inside
from tests.train.worlds import Wave, follow_the_wave, small, take_the_hint, train

ACTION = {"in_keys": [], "in_keys_inv": ["action"]}
SIZES = {"envs": 8, "rollout_steps": 25, "minibatch_size": 100, "steps": 200}


def taught(folder, chain=(), env_id="Wave-v0", teacher=follow_the_wave, networks=None, **options):
    config = small(env_id, out=folder, refit_steps=4000, **SIZES | options)
    chain = T.Compose(*chain)
    with Trainer(config, transform=chain, networks=networks, start_from=teacher) as trainer:
        trainer.train()
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return taught(tmp_path_factory.mktemp("wave"), [T.ActionClip(), T.VecNorm()], steps=400)


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "run"))


def played(run, env_id="Wave-v0", **given):
    """Return the mean return of the saved policy in a plain loop."""
    env, policy, total = gym.make(env_id), load_policy(run, **given), 0.0
    for seed in range(10):
        observation, done = env.reset(seed=seed)[0], False
        policy.reset()
        while not done:
            observation, reward, *ends, _ = env.step(policy.act(observation))
            total, done = total + reward, any(ends)
    return total / 10


def edited(run, edit, **options):
    with Trainer.resume(run, **options) as trainer:
        edit(trainer.env.transform)
        return trainer.train(), trainer.env.transform


def first(*members):
    return lambda chain: chain.__setitem__(slice(0), members)


def last(*members):
    return lambda chain: chain.extend(members)


class Stairs(T.Transform):
    """Rounds the action to quarters, and then turns it round. No search finds the way back."""

    def __init__(self):
        super().__init__(**ACTION)

    def inverse(self, frame):
        return {"action": (frame["action"] * -4).round() / 4}


class StairsWithEncode(Stairs):
    def encode(self, frame, state):
        return {"action": -frame["action"]}


class Saturating(T.Transform):
    def inverse(self, frame):
        return {"action": 2 * frame["action"].tanh()}


def angle(x):
    return torch.atan2(x[..., :1], x[..., 1:])


# With the least return that each allows: a lag of 2 misses about 0.6 in each of the first steps.
EDITS = {
    "not linear": (first(T.UnaryTransform(["phase"], fn=angle)), 23.5),
    "lag of observations": (first(T.Delay(2, ["phase"])), 22.5),
    "lag of actions": (first(T.Delay(2, in_keys_inv=["action"])), 23),
    "a filter": (first(T.LastAction(), T.ActionSmoothing(0.6)), 23.5),
    "a filter behind a lag": (first(T.ActionSmoothing(0.8), T.Delay(1, **ACTION)), 23),
    "relative actions": (last(Relative(), T.LastAction()), 22),
    "bins": (lambda chain: chain.__setitem__(0, T.ActionDiscretizer(21)), 23),
    "chunks": (last(T.ActionChunk(3)), 23),
    "a user's, which saturates": (last(Saturating(**ACTION)), 23),
    "a user's, with encode": (last(StairsWithEncode()), 23),
}


def test_a_new_range_is_fitted_to_the_latest_steps_and_folded(run):
    metrics, chain = edited(run, first(T.RangeNorm(["phase"], in_keys_inv=["action"], quantile=0)))
    assert chain[0].high["phase"].tolist() == pytest.approx([1, 1], abs=0.01)
    assert 1 < chain[0].high["action"].item() <= 2
    assert metrics["refit_unexplained"] < 1e-6 and played(run) > 23.5


@pytest.mark.parametrize("name", EDITS)
def test_the_policy_is_kept_across_an_edit_that_no_fold_can_follow(name, run):
    edit, least = EDITS[name]
    before = Wave.steps
    metrics, chain = edited(run, edit)
    assert metrics["refit_steps"] == Wave.steps - before <= 4000
    assert metrics["refit_return_before"] > 24 and metrics["refit_kl"] > 0.001
    assert metrics["refit_return_after"] == pytest.approx(played(run, transform=chain), abs=0.7)
    assert played(run, transform=chain) > least


@pytest.mark.parametrize(
    "members",
    [
        [T.Delay(2, **ACTION), T.LastAction()],
        [T.ActionSmoothing(0.6), T.Delay(1, **ACTION)],
        [T.ActionDiscretizer(21), T.LastAction()],
    ],
    ids=["lag", "a filter behind a lag", "bins"],
)
def test_what_a_chain_did_to_the_actions_can_be_taken_out_again(members, tmp_path):
    edited(taught(tmp_path, members), lambda chain: chain.clear())
    assert played(tmp_path) > 22.5


def test_an_edit_of_the_observations_needs_no_way_back_through_the_actions(run):
    stairs = edited(run, last(StairsWithEncode()))[1][-1]
    with Trainer.resume(run, transform=stairs) as trainer:
        trainer.env.transform[-1].__class__ = Stairs
        first(T.UnaryTransform(["phase"], fn=angle))(trainer.env.transform)
        assert trainer.train()["refit_return_after"] > 22


def test_without_a_way_back_the_edit_is_refused_and_the_error_names_the_hook(run):
    before = Checkpoint.load(run).tensors
    with pytest.raises(ValueError, match=r"was refused.*Stairs has no encode"):
        edited(run, last(Stairs()))
    torch.testing.assert_close(Checkpoint.load(run).tensors, before, rtol=0, atol=0)
    assert not list(run.glob("before-*"))


def test_a_chain_that_gives_nan_is_refused(run):
    with pytest.raises(ValueError, match=r"was refused.*NaN"):
        edited(run, last(T.UnaryTransform(["phase"], fn=torch.sqrt)))


def test_the_run_from_before_a_loss_is_kept_whole_and_the_plot_marks_the_edit(run, original):
    edited(run, last(T.Exclude("phase")))
    kept, earlier = Checkpoint.load(run / "before-400"), Checkpoint.load(original)
    torch.testing.assert_close(kept.tensors, earlier.tensors, rtol=0, atol=0)
    assert kept.run == earlier.run and read_metrics(run / "before-400") == read_metrics(original)
    assert played(run / "before-400") > 24 > 12 > played(run)
    assert read_metrics(run)[-1]["refit_return_after"] < 12
    plot_runs(run, run / "plot.svg")
    marks = 'id="edits', 'id="refit_return_before', 'id="refit_return_after'
    assert all(mark in (run / "plot.svg").read_text() for mark in marks)


def test_several_refits_in_one_update_are_logged_as_one(run):
    before = Wave.steps
    for member in T.Exclude("phase"), T.Delay(1):
        edited(run, last(member), refit_steps=600)
    edited(run, lambda chain: chain.__setitem__(0, T.ActionDiscretizer(3)))
    edited(run, last(T.CatFrames(2, -1)))
    row = read_metrics(run)[-1]
    assert row["refit_return_before"] > 24 > 12 > row["refit_return_after"]
    assert (row["refit_steps"], row["refit_kl"]) == (Wave.steps - before, None)


def test_an_edit_of_a_finished_run_is_evaluated_and_gives_a_new_best(tmp_path):
    edited(taught(tmp_path, eval_every=200), last(T.Exclude("phase")), refit_steps=600)
    assert played(tmp_path / "best-before-200") > 24 > 12 > played(tmp_path / "best")
    assert read_metrics(tmp_path)[-1]["eval_return"] < 12


def test_if_the_rewards_are_edited_too_the_critic_learns_their_values(run):
    """The first state of an episode is worth several rewards, each of which is now about -5."""
    with Trainer.resume(run) as trainer:
        trainer.env.transform.extend([T.Delay(1, ["phase"]), T.RewardScaling(-5, 0.1)])
        trainer.save()
        assert trainer.critic(trainer.env.reset())["state_value"].max() < -20


def test_an_edit_that_loses_nothing_is_only_folded(run):
    flip = T.UnaryTransform(**ACTION, fn=torch.neg, inv_fn=torch.neg)
    metrics, chain = edited(run, last(flip, T.CatFrames(2, -1, ["phase"])), steps=600)
    assert "refit_return_after" not in metrics and not list(run.glob("before-*"))
    assert metrics["refit_kl"] < 1e-6 and played(run, transform=chain) > 24


def test_the_fold_is_kept_if_the_student_is_worse(run, monkeypatch):
    cubed = last(T.UnaryTransform(["phase"], fn=lambda x: x + x**3))
    other = shutil.copytree(run, run.parent / "other")
    assert "refit_return_after" not in edited(other, cubed, refit_steps=0)[0]
    monkeypatch.setattr("pipeline.train.distilling.student._LEARNING_RATE", 3.0)
    metrics, chain = edited(run, last(T.UnaryTransform(["phase"], fn=lambda x: x + x**3)))
    assert metrics["refit_steps"] > 3000 and played(run, transform=chain) > 21
    actors = (Checkpoint.load(each).under("actor.") for each in (run, other))
    torch.testing.assert_close(*actors, rtol=1e-2, atol=1e-2)


def test_without_steps_new_actions_are_refused(run):
    with pytest.raises(ValueError, match="refit_steps is 0"):
        edited(run, lambda chain: chain.__setitem__(0, T.ActionDiscretizer(5)), refit_steps=0)


def test_the_critic_is_carried_over(tmp_path):
    """The value is 10 times the phase's sine, which the new input shows only as an angle."""

    def values(trainer):
        return trainer.critic(trainer.env.reset(seed=3))["state_value"].detach()

    config = small("Wave-v0", hidden_sizes=(32,), refit_steps=8000, **SIZES)
    with Trainer(config, transform=T.Select("phase")) as trainer:
        trainer.update()
        hidden, output = trainer.critic.body
        with torch.no_grad():
            hidden.weight[0], output.weight[0, 0] = torch.tensor([0.5, 0]), 5
        before = values(trainer)
        trainer.env.transform.append(T.UnaryTransform(["phase"], fn=angle))
        trainer.save()
        assert (values(trainer) - before).abs().mean() < 0.15 * before.std()


@pytest.mark.slow
def test_a_student_with_memory_makes_up_for_a_dropped_entry(tmp_path):
    taught(tmp_path, [T.Exclude("flash")], "Cue-v0", take_the_hint, memory="gru", rollout_steps=16)
    edited(tmp_path, lambda chain: chain.__setitem__(0, T.Exclude("hint")))
    assert played(tmp_path, "Cue-v0") == 8
    # Now the teacher is one that has to remember.
    edited(tmp_path, lambda chain: chain.__setitem__(0, T.Exclude("flash")))
    assert played(tmp_path, "Cue-v0") == 8 and (tmp_path / "before-200-2").is_dir()


def test_a_student_keeps_to_the_masks():
    def lowest_allowed(root):
        return root.set("action", root["action_mask"].argmax(-1))

    config = small("Masked-v0", refit_steps=3000, **SIZES)
    with Trainer(config, start_from=lowest_allowed) as trainer:
        trainer.env.transform.append(T.SignTransform(["policy"]))
        trainer.save()
        with tdnn.set_interaction_type(tdnn.InteractionType.DETERMINISTIC):
            data = trainer.env.rollout(20, trainer.actor, break_when_any_done=False)
        assert data["action"].equal(data["action_mask"].argmax(-1))
        assert sum(trainer.env.get_attr("forbidden")) == 0


class Lamp(gym.Env):
    """The picture is bright on the side that pays."""

    observation_space = gym.spaces.Dict(
        side=gym.spaces.Box(0, 1, (1,)), pixels=gym.spaces.Box(0, 255, (1, 40, 40), np.uint8)
    )
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, pixels = self.np_random.integers(2), np.zeros((1, 40, 40), np.uint8)
        pixels[..., 20 * self.side : 20 * self.side + 20] = 255
        return {"side": np.float32([self.side]), "pixels": pixels}, {}

    def step(self, action):
        reward = float(action == self.side)
        return self.reset()[0], reward, True, False, {}


def test_the_policy_goes_from_state_to_pixels_and_on_to_another_size(tmp_path):
    def lamps(n):
        return SerialEnv(n, Lamp)

    config = small("lamps", refit_steps=500, out=tmp_path, learning_rate=0.01, **SIZES)
    with Trainer(config, env=lamps, transform=T.Select("side")) as trainer:
        trainer.update()
        trainer.actor.heads[0].linear.weight.data.mul_(20)
        for members in [T.Select("pixels")], [T.Select("pixels"), T.Resize(36)]:
            trainer.env.transform[:] = members
            assert statistics.fmean(evaluate(trainer.env, trainer.actor, 20)) == 1
    with Trainer.resume(tmp_path, env=lamps, steps=208) as trainer:
        assert trainer.train()["step"] == 208


def own_networks(specs):
    """The actor squashes continuous actions with torch's own transform."""
    action, width = specs["action"], specs["phase"].shape[0]

    def layers(outputs, key):
        body = nn.Sequential(nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, outputs))
        return tdnn.TensorDictModule(body, ["phase"], [key])

    class Squashed(torch.distributions.TransformedDistribution):
        def __init__(self, outputs):
            normal = torch.distributions.Normal(outputs[..., :1], outputs[..., 1:].sigmoid())
            scaling = torch.distributions.AffineTransform(0, 2)
            super().__init__(normal, [torch.distributions.TanhTransform(), scaling])
            self.deterministic_sample = 2 * normal.loc.tanh()

    def choice(outputs):
        return torch.distributions.Categorical(logits=outputs.unsqueeze(-2))

    outputs, cls = (2, Squashed) if is_continuous(action) else (int(action.nvec), choice)
    head = tdnn.ProbabilisticTensorDictModule(["outputs"], ["action"], distribution_class=cls)
    actor = tdnn.ProbabilisticTensorDictSequential(layers(outputs, "outputs"), head)
    return actor, layers(1, "state_value")


@pytest.mark.parametrize(
    "member", [T.ActionDiscretizer(15), T.ObservationNorm(0, -1, **ACTION)], ids=["bins", "sign"]
)
def test_a_users_networks_follow_new_actions(member, tmp_path):
    edited(taught(tmp_path, networks=own_networks), last(member), networks=own_networks)
    assert played(tmp_path, networks=own_networks) > 20  # A blind policy has 9.


BATCHES = {
    "fillers": lambda n: Opaque([lambda: Counting(length=5)] * n),
    "tensors": lambda n: TensorEnv(Counters(lengths=[5] * n)),
}


@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("name", BATCHES)
def test_any_batch_is_distilled_in(name, memory):
    edit = at(32, lambda trainer: trainer.env.transform.append(T.Delay(2)))
    metrics = train(
        env=BATCHES[name], callback=edit, steps=32, refit_steps=400, memory=memory
    ).metrics
    assert 300 < metrics["refit_steps"] <= 400
    assert metrics["refit_return_after"] == metrics["refit_return_before"]


def test_an_edit_inside_the_batch_is_distilled():
    def balance(root):
        return root.set("action", root["observation"] @ torch.tensor([0.1, 0.3, 3, 1]) > 0)

    config, make = small(refit_steps=9000, envs=8), inside(SerialEnv)
    with Trainer(config, env=make, transform=T.Compose(), start_from=balance) as trainer:
        bend = T.UnaryTransform(["observation"], fn=lambda x: (9 * x).asinh())
        trainer.env.edit_transforms(lambda chain: chain.append(bend.clone()))
        assert min(evaluate(trainer.env, trainer.actor, 4)) > 400


def test_an_env_whose_episodes_never_end_keeps_the_student():
    edit = at(32, lambda trainer: trainer.env.transform.append(T.Delay(2)))
    options = {"env_kwargs": {"length": 10**6}, "envs": 1, "steps": 32, "refit_steps": 300}
    metrics = train("Counting-v0", callback=edit, **options).metrics
    assert "refit_return_after" not in metrics and 2000 < metrics["refit_steps"] <= 2100


def stopping(number):
    """Return a transform that bends the phase, and sends a signal once distilling is under way."""
    started = Wave.steps

    def bend(x):
        nonlocal started
        if Wave.steps > started + 2500:
            started = math.inf
            os.kill(os.getpid(), number)
        return angle(x)

    return T.UnaryTransform(["phase"], fn=bend)


@pytest.mark.parametrize("is_training", [True, False])
def test_ctrl_c_during_distilling_leaves_the_run_as_it_was(is_training, run):
    states = []

    def edit(trainer):
        trainer.save()
        states.append(Checkpoint.load(run).tensors)
        trainer.env.transform.insert(0, stopping(signal.SIGINT))

    with Trainer.resume(run, steps=800) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(edit) if is_training else (edit(trainer), trainer.update())
        assert len(trainer.env.transform) == 2 and not list(run.glob("before-*"))
        torch.testing.assert_close(Checkpoint.load(run).tensors, states[0], rtol=0, atol=0)
        trainer.save()
        torch.testing.assert_close(Checkpoint.load(run).tensors, states[0], rtol=0, atol=0)
        assert trainer.train()["step"] == 800


KILLED = """
import os, sys
from pipeline.train import Trainer
from tests.train import worlds
step = worlds.Wave.step
worlds.Wave.step = lambda *given: os._exit(9) if worlds.Wave.steps > 2000 else step(*given)
options = dict(out=sys.argv[1], chain_at={64: sys.argv[2]}, steps=96, refit_steps=3000)
Trainer(worlds.small("Wave-v0", **options)).train()
"""


def test_after_a_kill_during_distilling_the_run_resumes_from_the_edit(tmp_path):
    run, file = tmp_path / "run", chain_file(tmp_path, T.ActionDiscretizer(5))
    command = [sys.executable, "-c", KILLED, run, file]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=200).returncode == 9
    saved = Checkpoint.load(run)
    assert saved.run["step"] == 64 and isinstance(saved.chain()[0], T.ActionClip)
    with Trainer.resume(run, refit_steps=600) as trainer:
        assert "refit_return_after" in trainer.train()
        assert isinstance(trainer.env.transform[0], T.ActionDiscretizer)
    assert [each.name for each in run.glob("before-*")] == ["before-64"]
    assert Checkpoint.load(run / "before-64").run["edits"] == []
