"""An edit of a running chain keeps the policy. With a limit, it may be refused."""

import copy
import json
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv
from pipeline.train import TrainConfig, Trainer, evaluate, load_policy, read_metrics
from pipeline.train.chain_changes import change_chain
from pipeline.train.runs.checkpoints import Checkpoint
from tests.train.worlds import small, train

STATES = np.random.default_rng(0).normal(0, 0.1, (60, 4)).astype(np.float32)


def chain_file(folder, *transforms):
    (folder / "chain.json").write_text(json.dumps(T.to_config(T.Compose(*transforms))))
    return folder / "chain.json"


def at(step, edit):
    return lambda trainer: edit(trainer) if trainer.step == step else None


def actions(run, **given):
    policy = load_policy(run, **given)
    return [int(policy.act(state)) for state in STATES]


def sharpen(trainer):
    """A young actor gives nearly the same in every state, which would hide any fault."""
    with torch.no_grad():
        trainer.actor.heads[0].linear.weight.mul_(100)


def edited_after_training(folder, edit, **options):
    """Return the run's actions in some states before and after the edit, and its metrics."""
    with Trainer(small(out=folder), **options) as trainer:
        trainer.train(at(64, sharpen))
        before = actions(folder)
        edit(trainer)
        trainer.save()
    assert 5 < sum(before) < len(before) - 5
    return before, actions(folder)


def test_popping_the_normaliser_keeps_the_return():
    with Trainer(TrainConfig("CartPole-v1", steps=6144)) as trainer:
        trainer.train()
        before = evaluate(trainer.env, trainer.actor, 8, seed=0)
        assert isinstance(trainer.env.transform.pop(0), T.VecNorm)
        assert evaluate(trainer.env, trainer.actor, 8, seed=0) == before
    assert min(before) > 100


class Relative(T.Transform):
    def __init__(self):
        super().__init__([], [], ["action"])

    def update(self, frame, state):
        return {"last": frame["action"]}

    def inverse(self, frame, state):
        return frame | {"action": frame["action"] + state["last"]}


@pytest.mark.parametrize(
    "member", [T.ActionDiscretizer(3), Relative(), T.Delay(2, in_keys_inv=["action"])]
)
def test_an_edit_of_actions_above_the_limit_is_undone_and_the_run_is_saved_without_it(
    member, tmp_path
):
    config = small("Pendulum-v1", out=tmp_path, refit_max_kl=0.05)
    with Trainer(config, transform=T.VecNorm()) as trainer:
        with pytest.raises(ValueError, match="was refused.*what the policy's actions do"):
            trainer.train(lambda trainer: trainer.env.transform.append(member))
        saved = Checkpoint.load(tmp_path)
        assert (saved.run["step"], len(saved.chain()), len(trainer.env.transform)) == (32, 1, 1)
        assert trainer.train()["step"] == 64


@pytest.mark.parametrize(
    "member", [T.ActionClip(), T.TrainingOnly(T.Delay(2, in_keys_inv=["action"]))]
)
def test_an_edit_that_leaves_the_deployed_actions_alone_is_taken(member):
    edit = at(32, lambda trainer: trainer.env.transform.append(member))
    assert train("Pendulum-v1", T.VecNorm(), edit).env.transform[-1] is member


def test_an_untrained_policy_has_nothing_to_lose():
    with Trainer(small("Pendulum-v1"), transform=T.Compose()) as trainer:
        trainer.env.transform.append(T.ActionDiscretizer(3))
        assert "refit_return_after" not in trainer.update()
    with Trainer(small("Range-v0"), transform=T.Compose()) as trainer:
        trainer.env.transform.append(T.ActionScaling())
        trainer.update()
        assert trainer.actor.get_dist(trainer.env.reset()).mode.abs().max() < 0.1
    with Trainer(small("Pendulum-v1"), transform=T.Compose()) as trainer:
        trainer.env.transform.extend([Relative(), T.CatFrames(2, -1)])
        assert trainer.update()["refit_unexplained"] == 0


def shifted_norm():
    return T.ObservationNorm([0.3, -0.2, 0.1, 0.4], [-3.0, 2, -5, 0.5])


def plain_norm():
    return T.ObservationNorm([0.0] * 4, [1.0] * 4)


def test_loading_a_state_into_a_member_is_followed(tmp_path):
    def load(trainer):
        trainer.env.transform[0].load_state_dict(shifted_norm().state_dict())

    before, after = edited_after_training(tmp_path, load, transform=plain_norm())
    assert after == before
    assert Checkpoint.load(tmp_path).chain()[0].scale.tolist() == [-3, 2, -5, 0.5]


def test_writing_into_a_parameter_of_the_chain_is_followed(tmp_path):
    def chain():
        torch.manual_seed(0)
        return T.UnaryTransform(["observation"], fn=torch.nn.Linear(4, 6, bias=False))

    with Trainer(small(out=tmp_path), transform=chain()) as trainer:
        trainer.train(at(64, sharpen))
        before = actions(tmp_path, transform=chain())
        next(trainer.env.transform.parameters()).data.neg_()
        trainer.save()
    assert actions(tmp_path, transform=chain()) == before and 0 < sum(before) < len(before)


class Gain(T.TensorTransform):
    def __init__(self, factors):
        super().__init__(["observation"])
        self.factors = factors

    def transform_tensor(self, x):
        return x * self.factors


@pytest.mark.parametrize(
    ("make", "name"),
    [(Gain, "factors"), (lambda ones: T.ClipTransform(low=0 * ones, high=ones), "high")],
)
def test_a_refused_write_into_a_tensor_setting_is_undone(make, name):
    member = make(torch.ones(4))
    with Trainer(small(refit_max_kl=1e-9), transform=member) as trainer:
        with pytest.raises(ValueError, match="loses what the policy needs"):
            trainer.train(lambda _: getattr(member, name).zero_())
        assert getattr(member, name).tolist() == [1] * 4 and trainer.train()["step"] == 64


def test_weights_that_are_loaded_together_with_their_statistics_stay_as_they_are():
    other = train(seed=1, steps=128)
    with Trainer(small()) as trainer:
        trainer.update()
        trainer.env.load_state_dict(other.env.state_dict())
        trainer.actor.load_state_dict(other.actor.state_dict())
        trainer.save()
        torch.testing.assert_close(trainer.actor.state_dict(), other.actor.state_dict())


def inside(batch, *members):
    def make_one():
        return TransformedEnv(GymEnv("CartPole-v1"), T.Compose(*copy.deepcopy(members)))

    return lambda n: batch(n, make_one)


def workers(n, make):
    return ParallelEnv(n, make, workers=1)


@pytest.mark.parametrize(
    ("batch", "edit"),
    [
        (SerialEnv, lambda chain: chain.append(shifted_norm())),
        (SerialEnv, lambda chain: chain.append(T.CatFrames(2, -1))),
        (SerialEnv, lambda chain: chain.append(T.VecNorm().freeze())),
        pytest.param(workers, lambda c: c.append(T.VecNorm().freeze()), marks=pytest.mark.slow),
    ],
)
def test_an_edit_inside_the_batch_is_followed_and_reaches_the_evaluation(batch, edit):
    config = small(steps=96, eval_every=32, eval_episodes=2, learning_rate=1e-12)
    with Trainer(config, env=inside(batch), transform=T.Compose()) as trainer:
        sharpen(trainer)
        scores = []

        def note_and_edit(trainer):
            scores.append(trainer.metrics["eval_return"])
            if trainer.step == 32:
                trainer.env.edit_transforms(edit)

        trainer.train(note_and_edit)
        assert scores == scores[:1] * 3


@pytest.mark.parametrize("batch", [SerialEnv, pytest.param(workers, marks=pytest.mark.slow)])
def test_a_refused_edit_inside_the_batch_is_undone_there(batch):
    def blind(trainer):
        sharpen(trainer)
        trainer.env.edit_transforms(lambda chain: chain.append(T.ClipTransform(low=0, high=0)))

    with Trainer(small(refit_max_kl=0.05), env=inside(batch, plain_norm())) as trainer:
        sharpen(trainer)
        with pytest.raises(ValueError, match="was refused.*raise refit_max_kl"):
            trainer.train(blind)
        assert trainer.env.base_env.observation_spec["observation"].high.min() > 0
        assert trainer.train()["step"] == 64


def test_an_edit_of_rewards_inside_the_batch_needs_no_refit():
    def edit(trainer):
        trainer.env.edit_transforms(lambda chain: chain.append(T.RewardScaling(0, 2)))

    assert "refit_kl" not in train(env=inside(SerialEnv, T.VecNorm()), callback=edit).metrics


class TwoTasks(gym.Env):
    """Only the second task shows anything in the second column."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, is_second):
        self.shown = np.float32([1, is_second])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32) * self.shown, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_a_loss_in_the_last_rows_of_a_large_batch_is_seen():
    def make(n):
        return SerialEnv(n, [lambda i=i: TwoTasks(i >= 64) for i in range(n)])

    def drop(trainer):
        trainer.actor.heads[0].linear.weight.data.copy_(torch.tensor([[0.0, -9], [0, 9]]))
        trainer.env.transform.append(T.ObservationNorm(0, [1.0, 0.0]))

    sizes = {"envs": 128, "rollout_steps": 8, "steps": 2048, "minibatch_size": 1024}
    with pytest.raises(ValueError, match="loses what the policy needs"):
        train("tasks", T.Compose(), drop, make, hidden_sizes=(), refit_max_kl=0.05, **sizes)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_refit_is_judged_on_the_step_counts_of_whole_episodes(is_resumed, tmp_path):
    """The actor changes its mind at step 200 of 300, long after a rollout's 16 steps."""

    def act_on_the_count(trainer):
        linear = trainer.actor.heads[0].linear
        linear.weight.data.copy_(torch.tensor([[0.0], [0.1]]))
        linear.bias.data.copy_(torch.tensor([0.0, -20]))

    sizes = {"envs": 64, "steps": 64 * 16 * 20, "minibatch_size": 1024, "epochs": 1}
    sizes["refit_max_kl"] = 0.05
    config = small("Counting-v0", env_kwargs={"length": 300}, hidden_sizes=(), **sizes)
    chain = T.Compose(T.StepCounter(), T.Select("step_count"))
    trainer = Trainer(TrainConfig(**vars(config) | {"out": tmp_path}), transform=chain)
    for _ in range(1 if is_resumed else 19):
        trainer.update()
    act_on_the_count(trainer)
    if is_resumed:
        trainer.close()
        trainer = Trainer.resume(tmp_path)
    with trainer:
        trainer.env.transform.append(T.ClipTransform(["step_count"], high=150))
        with pytest.raises(ValueError, match="loses what the policy needs"):
            trainer.update()


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize(
    "member",
    [
        T.VecNorm(["observation"], clip=10.0).freeze(),
        T.VecNorm(clip=10),
        T.VecNorm(),
        T.Compose(T.VecNorm().freeze()),
    ],
)
def test_a_planned_chain_keeps_the_statistics_of_the_default_one(member, refit, tmp_path):
    def note(trainer):
        (norm,) = (each for each in trainer.env.transform.modules() if type(each) is T.VecNorm)
        seen.append((norm.statistics.count("observation"), norm.frozen, norm.clip))

    seen, plan = [], {32: chain_file(tmp_path, member)}
    train("Counting-v0", None, note, env_kwargs={"length": 99}, chain_at=plan, refit=refit)
    clip = next(each.clip for each in member.modules() if type(each) is T.VecNorm)
    assert seen == [(34, member.frozen, clip), (34 if member.frozen else 66, member.frozen, clip)]


def test_a_planned_limit_keeps_the_counts_of_running_episodes(tmp_path):
    plan = {32: chain_file(tmp_path, T.StepCounter(max_steps=20))}
    options = {"env_kwargs": {"length": 99}, "chain_at": plan}
    trainer = train("Counting-v0", T.StepCounter(max_steps=50), **options)
    assert trainer.metrics["returns"] == [sum(range(21))] * 2


def test_changing_a_chain_gives_each_normaliser_its_own_statistics():
    chain = T.Compose(first := T.VecNorm(["a"]), second := T.VecNorm(["b"]))
    wanted = T.Compose(T.VecNorm(["b"], clip=5.0), T.VecNorm(["c"]))
    change_chain(chain, T.to_config(wanted))
    assert chain[0] is second and chain[1] is not first
    assert T.to_config(chain) == T.to_config(wanted)


@pytest.mark.parametrize("refit", [True, False])
def test_a_planned_edit_inside_the_last_rollout_is_trained_on(refit, tmp_path):
    plan = {50: chain_file(tmp_path, T.VecNorm())}
    train(transform=T.Compose(), chain_at=plan, out=tmp_path / "run", refit=refit)
    saved = Checkpoint.load(tmp_path / "run")
    assert [step for step, _ in saved.run["chains"]][-1] == 32
    assert saved.chain()[0].statistics.count("observation") >= 32


def test_a_planned_edit_is_not_made_once_the_target_is_reached(tmp_path):
    options = {
        "steps": 640,
        "target_return": 10,
        "chain_at": {96: chain_file(tmp_path, T.VecNorm())},
    }
    trainer = train("Counting-v0", T.Compose(), env_kwargs={"length": 4}, **options)
    assert (trainer.step, len(trainer.env.transform)) == (96, 0)


def test_update_makes_the_planned_edits(tmp_path):
    with Trainer(small(chain_at={32: chain_file(tmp_path, T.CatFrames(2, -1))})) as trainer:
        assert ["refit_kl" in trainer.update() for _ in range(2)] == [False, True]


@pytest.mark.parametrize("step", [32, 96])
def test_the_best_policy_is_set_aside_when_it_reads_what_has_been_removed(step, tmp_path):
    remove = at(step, lambda trainer: trainer.env.transform.append(T.Exclude("gear")))
    chain = T.Compose(T.ActionClip(), T.Select("gear", "position"))
    train("Mixed-v0", chain, remove, steps=96, eval_every=32, out=tmp_path)
    best, earlier = (Checkpoint.load(tmp_path / n) for n in ("best", f"best-before-{step}"))
    assert best.run["networks"]["actor_keys"] == [["position"]]
    assert earlier.run["networks"]["actor_keys"] == [["gear"], ["position"]]


def test_the_best_policy_stays_across_an_edit_that_loses_nothing(tmp_path):
    stack = at(32, lambda trainer: trainer.env.transform.append(T.CatFrames(2, -1)))
    train("Counting-v0", callback=stack, eval_every=32, out=tmp_path)
    assert [folder.name for folder in tmp_path.glob("best*")] == ["best"]
    assert Checkpoint.load(tmp_path / "best").run["step"] == 32


def test_a_normaliser_of_rewards_forgets_a_scale_that_an_edit_has_changed():
    scale = at(64, lambda trainer: trainer.env.transform.insert(0, T.RewardScaling(0, 1000)))
    trainers = [train(transform=T.RewardNorm(), callback=edit) for edit in (None, scale)]
    old, new = (each.env.transform[-1].statistics.var("reward") for each in trainers)
    assert float(new / old) == pytest.approx(1e6, rel=0.01)


def test_a_chain_that_cannot_be_copied_names_the_option():
    member = T.SignTransform("reward")
    member.lock = threading.Lock()
    with pytest.raises(TypeError, match="refit=False"):
        Trainer(small(), transform=member)


def test_the_command_line_can_turn_refitting_off(tmp_path):
    from pipeline.train import main

    words = f"train CartPole-v1 --steps 64 --envs 2 --out {tmp_path}".split()
    assert main([*words, "--no-refit"]) == 0 and not Checkpoint.load(tmp_path).config().refit
    assert main(["train", "--resume", str(tmp_path), "--refit"]) == 0
    assert Checkpoint.load(tmp_path).config().refit and len(read_metrics(tmp_path)) == 1
