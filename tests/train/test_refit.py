"""Carrying networks over an edit, in the trainer and in a loop of one's own."""

import copy
import json
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import nn as tdnn
from torch import nn

import pipeline.transforms as T
from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TensorEnv, TransformedEnv
from pipeline.keys import flatten
from pipeline.models import carry_memory, make_actor_critic
from pipeline.train import Trainer, export_policy, load_policy, main, read_metrics, refit
from pipeline.train.runs.plotting import group_runs
from tests.tensor_toys import MODES, Counters, on_tensors
from tests.toys import Counting, Opaque, Sampling
from tests.train import parts
from tests.train.replays import Tape
from tests.train.worlds import Masked, small, train


def frames(n, key="observation"):
    return T.CatFrames(n, -1, [key])


def batch(make, chain, n=4):
    return TransformedEnv(SerialEnv(n, make), T.Compose(*chain), keep_raw=True)


def cartpole():
    return GymEnv("CartPole-v1")


def sharpened(*networks):
    """New networks give nearly the same in every state, which would hide any fault."""
    torch.manual_seed(0)
    for parameter in nn.ModuleList(networks).parameters():
        parameter.data += 0.5 * torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    return networks


def collect(env, actor, critic, steps=96, seed=0):
    env.set_seed(seed)
    return env.rollout(steps, tdnn.TensorDictSequential(actor, critic), break_when_any_done=False)


def outputs(base, chain, actor, critic, actions=None):
    """Run a frozen chain on other episodes than any fit has seen, with random actions."""
    env = TransformedEnv(base, chain.frozen_copy().eval())
    carry_memory(env, actor, critic)
    env.set_seed(99)

    def policy(root):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            action = actor.get_dist(root).sample()
        root["log_prob"] = actor.get_dist(root).log_prob(action)
        return env.rand_action(critic(root))

    data = env.rollout(40, policy, break_when_any_done=False)
    return data["log_prob"], data["state_value"]


def check_exact(env, edit, actor, critic, elsewhere=None, tolerance=2e-4):
    data = collect(env, actor, critic)
    before = outputs(elsewhere or env.base_env, env.transform, actor, critic)
    result = refit(env, edit, data, actor, critic, max_kl=math.inf if elsewhere else 1e-6)
    after = outputs(elsewhere or env.base_env, env.transform, actor, critic)
    torch.testing.assert_close(after, before, rtol=tolerance, atol=tolerance)
    collect(env, actor, critic, 2)
    return result


def put(index, member):
    return lambda chain: chain.__setitem__(index, member)


def add(*members):
    return lambda chain: chain.extend(members)


MIXING = torch.tensor([[1.0, 2, 0, 0], [0, 1, 3, 0], [0, 0, 1, -1], [1, 0, 0, 1]])
EXACT = {
    "more frames": lambda: ([T.VecNorm(), frames(2)], put(1, frames(4))),
    "frames under a norm": lambda: ([frames(2), T.VecNorm()], put(0, frames(4))),
    "rename": lambda: ([T.VecNorm()], add(T.Rename(["observation"], [("a", "b")]))),
    "rename under a norm": lambda: (
        [T.VecNorm()],
        lambda c: c.insert(0, T.Rename("observation", "x")),
    ),
    "reverse": lambda: ([], add(T.UnaryTransform(fn=lambda x: x.flip(-1)))),
    "mix": lambda: ([], add(T.UnaryTransform(fn=lambda x: x @ MIXING))),
    "add": lambda: ([], add(T.LastAction(), T.StepCounter())),
    "join": lambda: ([], add(T.LastAction(), T.OneHotEncode(), T.CatTensors())),
    "rescale": lambda: ([], add(T.ObservationNorm(3, [-20, 1, 0.1, 5]))),
    "rescale under a norm": lambda: (
        [T.VecNorm(clip=9)],
        lambda c: c.insert(0, T.ObservationNorm(3, 1e3)),
    ),
    "add a norm": lambda: ([frames(2)], add(T.VecNorm(), T.RewardNorm())),
    "drop a norm": lambda: ([T.VecNorm(), frames(2)], lambda chain: chain.pop(0)),
    "reorder": lambda: ([T.VecNorm(), frames(2)], lambda chain: chain.reverse()),
    "behind noise": lambda: ([T.AddNoise(0.1), T.Delay((0, 2)), frames(2)], put(2, frames(3))),
    "noise in training": lambda: ([], add(T.TrainingOnly(T.AddNoise(1.0)))),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_affine_edit_changes_no_output(name):
    chain, edit = EXACT[name]()
    env = batch(cartpole, chain)
    assert check_exact(env, edit, *sharpened(*make_actor_critic(env))).unexplained < 1e-6


@pytest.mark.parametrize("options", [{"memory": "gru"}, {"memory": "lstm"}, {"hidden_sizes": ()}])
def test_the_default_networks_are_refitted_whatever_their_first_layer_is(options):
    env = batch(lambda: GymEnv("Pendulum-v1"), [T.ActionClip(), T.VecNorm()])
    networks = sharpened(*make_actor_critic(env, squash=True, **options))
    check_exact(env, add(frames(3), T.LastAction()), *networks)


def test_more_frames_and_added_entries_get_no_weight_at_all():
    env = batch(cartpole, [frames(2)])
    actor, critic = sharpened(*make_actor_critic(env))
    weight, old = actor.body[0].weight, actor.body[0].weight.clone()
    check_exact(
        env, lambda chain: (put(0, frames(4))(chain), chain.append(T.StepCounter())), actor, critic
    )
    assert actor.in_keys == ["observation", "step_count"] and weight is actor.body[0].weight
    assert not weight[:, :8].any() and not weight[:, 16].any()
    torch.testing.assert_close(weight[:, 8:16], old)


class Rooms(gym.Env):
    """Stays in the first ``reach`` of its rooms. With a reach of 2, its gauge is always 5."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        room=gym.spaces.Discrete(9), gauge=gym.spaces.Box(-9, 9, (2,))
    )

    def __init__(self, reach):
        self.reach = reach

    def observe(self):
        room = self.np_random.integers(self.reach)
        return {"room": room, "gauge": np.float32([self.np_random.random(), max(room + 3, 5)])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize("norm", [T.ObservationNorm(1, -3, ["all"]), T.VecNorm(eps=0.01)])
def test_inputs_that_never_varied_are_carried_over_too(norm):
    env = batch(lambda: Rooms(2), [T.OneHotEncode(), T.CatTensors(out_key="all")])
    networks = sharpened(*make_actor_critic(env))
    check_exact(env, add(frames(3, "all"), norm), *networks, SerialEnv(4, lambda: Rooms(9)))


def test_a_clip_that_cuts_in_does_not_bend_the_map():
    env = batch(cartpole, [frames(2)])
    actor, critic = make_actor_critic(env)
    old, data = actor.body[0].weight.clone(), collect(env, actor, critic)
    edit = add(T.ObservationNorm(0, 2), T.ClipTransform(low=-0.8, high=0.8))
    assert refit(env, edit, data, actor, critic).unexplained > 0.05
    torch.testing.assert_close(actor.body[0].weight, old / 2)


@pytest.mark.parametrize("edit", [T.Rename(["policy", "critic"], ["a", "b"]), frames(2, "critic")])
def test_masks_stay_binding_and_the_actor_stays_blind_to_the_critics_group(edit):
    env = batch(Masked, [T.ActionMask()])
    actor, critic = sharpened(*make_actor_critic(env, memory="gru"))
    check_exact(env, add(edit), actor, critic)
    assert not {"b", "critic"} & set(actor.in_keys) and len(critic.encoder.inputs) == 3
    assert sum(env.get_attr("forbidden")) == 0


def test_joining_the_critics_group_into_the_actors_input_is_refused():
    env = batch(Masked, [T.Exclude("action_mask")])
    actor, critic = make_actor_critic(env)
    with pytest.raises(ValueError, match="joined with entries that it did not read"):
        refit(
            env, add(T.CatTensors(["policy", "critic"])), collect(env, actor, critic), actor, critic
        )


def pictures():
    space = gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)
    return Sampling(gym.spaces.Dict(pixels=space), gym.spaces.Discrete(2))


def test_frames_before_convolutions_can_be_added_and_dropped():
    env = batch(pictures, [T.CatFrames(2, -3)], n=2)
    actor, critic = sharpened(*make_actor_critic(env))
    check_exact(
        env, lambda c: (put(0, T.CatFrames(3, -3))(c), c.append(T.LastAction())), actor, critic
    )
    data, first = collect(env, actor, critic, 48), actor.encoder.parts[0].layers[0]
    newest = first.weight[:, -1].clone()
    result = refit(
        env, put(0, T.CatFrames(1, -3, ["pixels"])), data, actor, critic, max_kl=math.inf
    )
    assert result.unexplained > 0.9 and first.weight.shape[1] == 1
    assert torch.cosine_similarity(first.weight.flatten(), newest.flatten(), 0) > 0.9
    with pytest.raises(ValueError, match="Only its features or channels"):
        refit(env, add(T.Resize(40, in_keys=["pixels"])), data, actor, critic)


def test_a_loss_is_measured_and_above_the_limit_everything_is_put_back():
    env = batch(cartpole, [T.VecNorm(), frames(2)])
    actor, critic = sharpened(*make_actor_critic(env))
    data, members = collect(env, actor, critic), list(env.transform)
    before = copy.deepcopy([env.state_dict(), actor.state_dict(), flatten(env.observe())])

    def blind(chain):
        chain[1].N = 1
        chain.insert(0, T.UnaryTransform(fn=lambda x: x[..., :1]))

    with pytest.raises(ValueError, match=r"unexplained, and the KL is .* raise max_kl"):
        refit(env, blind, data, actor, critic, max_kl=1e-3)
    assert list(env.transform) == members and env.transform[1].N == 2
    after = [env.state_dict(), actor.state_dict(), flatten(env.observe())]
    torch.testing.assert_close(after, before, rtol=0, atol=0)

    old, raw = copy.deepcopy(actor), data["raw"]
    old_logits = old.get_dist(env.transform(raw)).logits.log_softmax(-1)
    result = refit(env, blind, data, actor, critic, max_kl=math.inf)
    new_logits = actor.get_dist(env.transform(raw)).logits.log_softmax(-1)
    kl = (old_logits.exp() * (old_logits - new_logits)).sum(-1).mean().item()
    assert result.kl == pytest.approx(kl, rel=0.15) and 0.3 < result.unexplained <= 1


ON_ACTIONS = {"in_keys": [], "in_keys_inv": ["action"]}


def mapping_actions(function):
    return T.UnaryTransform(**ON_ACTIONS, fn=torch.clone, inv_fn=function)


def in_the_env(make, chain, actor):
    """Return the likeliest actions as they arrive in an env."""
    tape = Tape(make())
    env = TransformedEnv(GymWrapper(tape), chain.frozen_copy())
    env.set_seed(5)
    with tdnn.set_interaction_type(tdnn.InteractionType.DETERMINISTIC):
        env.rollout(12, actor, break_when_any_done=False)
    return np.array([step[-1] for step in tape.steps])


def arm():
    box = gym.spaces.Box(np.float32([-1, 2]), np.float32([1, 6]))
    return Sampling(gym.spaces.Box(-1, 1, (3,)), box)


def dials():
    return Sampling(gym.spaces.Box(-1, 1, (3,)), gym.spaces.MultiDiscrete([3, 4]))


ACTION_EDITS = {
    "scaling": (arm, lambda: T.ActionScaling(), {}),
    "a line": (arm, lambda: T.ObservationNorm([3, 0], [-2, 10], **ON_ACTIONS), {}),
    "a line, squashed": (arm, lambda: T.ObservationNorm(3, -2, **ON_ACTIONS), {"squash": True}),
    "a user's, without encode": (arm, lambda: mapping_actions(lambda x: 1 - x.flip(-1) / 4), {}),
    "a new name": (arm, lambda: T.Rename([], [], ["action"], [("motor", "torque")]), {}),
    "a new shape": (arm, lambda: T.UnsqueezeTransform(-1, **ON_ACTIONS), {}),
    "another order of choices": (dials, lambda: Rotating(), {}),
}


class Rotating(T.Transform):
    def inverse(self, frame):
        return {"action": (frame["action"] + 1) % torch.tensor([3, 4])}


@pytest.mark.parametrize("name", ACTION_EDITS)
def test_an_affine_edit_of_the_actions_is_folded_into_the_head(name):
    make, member, options = ACTION_EDITS[name]
    env = batch(make, [T.LastAction()])
    actor, critic = sharpened(*make_actor_critic(env, **options))
    before, data = in_the_env(make, env.transform, actor), collect(env, actor, critic)
    assert refit(env, add(member()), data, actor, critic).kl < 1e-6
    np.testing.assert_allclose(in_the_env(make, env.transform, actor), before, atol=1e-4)
    assert len(np.unique(before, axis=0)) > 1


def test_the_noise_of_the_actions_and_the_inputs_that_show_them_follow_their_scale():
    env = batch(arm, [T.LastAction()])
    actor, critic = sharpened(*make_actor_critic(env))
    before, data = in_the_env(arm, env.transform, actor), collect(env, actor, critic)
    log_std = actor.get_dist(env.reset()).log_std.clone()
    line = T.ObservationNorm(0, [-2, 10], **ON_ACTIONS)
    refit(env, lambda chain: chain.insert(0, line), data, actor, critic)
    np.testing.assert_allclose(in_the_env(arm, env.transform, actor), before, atol=1e-4)
    grown = actor.get_dist(env.reset()).log_std - log_std
    torch.testing.assert_close(grown.exp(), torch.tensor([2.0, 10]))


def test_without_a_trainer_actions_that_cannot_be_folded_are_refused():
    env = batch(lambda: GymEnv("Pendulum-v1"), [])
    actor, critic = make_actor_critic(env)
    heads, data = actor.heads, collect(env, actor, critic, 16)
    with pytest.raises(ValueError, match="what the policy's actions do"):
        refit(env, add(T.ActionDiscretizer(3)), data, actor, critic)
    assert not len(env.transform) and actor.heads is heads


def test_new_statistics_are_warmed_and_those_that_still_fit_are_kept():
    env = batch(cartpole, [kept := T.VecNorm()])
    actor, critic = make_actor_critic(env)
    collect(env, actor, critic, seed=1)
    data, count = collect(env, actor, critic), kept.statistics.count("observation")
    new = T.VecNorm(["copy"])
    edit = lambda c: c.insert(0, T.Rename("observation", "copy", create_copy=True)).insert(1, new)  # noqa: E731
    kept.in_keys = ["observation"]
    refit(env, edit, data, actor, critic)
    starts = torch.cat([torch.ones(4, 1, dtype=bool), data["next", "done"][:, :-1, 0]], 1)
    seen = torch.cat(
        [data["raw", "observation"][starts], data["raw", "next", "observation"].flatten(0, 1)]
    )
    torch.testing.assert_close(new.loc["copy"], seen.double().mean(0))
    assert kept.statistics.count("observation") == count


@pytest.mark.parametrize("make", [parts.linear_networks, parts.recurrent_networks])
def test_own_networks_and_their_optimiser_follow(make):
    env = batch(cartpole, [frames(2)])
    actor, critic = make(env.specs)
    carry_memory(env, actor)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 0.01)

    def descend():
        loss = critic(collect(env, actor, critic, 8))["state_value"].square().mean()
        loss.backward()
        optimizer.step()
        return loss

    weight, alive = critic.module.weight, descend()
    old = copy.deepcopy(optimizer.state[weight])
    before = outputs(env.base_env, env.transform, actor, critic)

    def edit(chain):
        chain[:] = frames(3), T.ObservationNorm(0, 2), T.Rename("observation", "x")

    refit(env, edit, collect(env, actor, critic), actor, critic, optimizer=optimizer)
    torch.testing.assert_close(outputs(env.base_env, env.transform, actor, critic), before)
    state = optimizer.state[weight]
    torch.testing.assert_close(state["exp_avg"], nn.functional.pad(2 * old["exp_avg"], (4, 0)))
    torch.testing.assert_close(state["exp_avg_sq"][:, 4:], 4 * old["exp_avg_sq"])
    torch.testing.assert_close(state["exp_avg_sq"][0, 0], 4 * old["exp_avg_sq"].mean())
    assert descend().isfinite() and alive.grad_fn and weight.grad.shape == (1, 12)


def test_a_network_without_a_distribution_may_lose_nothing_unless_that_is_allowed():
    env = batch(cartpole, [frames(2)])
    q = tdnn.TensorDictModule(nn.Linear(8, 2), ["observation"], ["values"])
    data = env.rollout(64, break_when_any_done=False)
    assert refit(env, put(0, frames(3)), data, q).kl == 0
    with pytest.raises(ValueError, match="KL is inf"):
        refit(env, put(0, frames(1)), data, q)


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x[..., :1]


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 1, bias=False), lambda: Skipping(4, 1)])
def test_a_critic_that_cannot_take_up_the_map_is_refused(make):
    env = batch(cartpole, [])
    critic = tdnn.TensorDictModule(make(), ["observation"], ["state_value"])
    data = env.rollout(64, break_when_any_done=False)
    with pytest.raises(ValueError, match="'state_value' of network 1 would change"):
        refit(env, add(T.ObservationNorm(3, 2)), data, make_actor_critic(env)[0], critic)
    assert not len(env.transform)


def test_a_critic_may_read_the_action():
    env = batch(lambda: GymEnv("Pendulum-v1"), [])
    joining = tdnn.TensorDictModule(lambda *x: torch.cat(x, -1), ["observation", "action"], ["x"])
    q = tdnn.TensorDictSequential(joining, tdnn.TensorDictModule(nn.Linear(4, 1), ["x"], ["q"]))
    data = env.rollout(64, break_when_any_done=False)
    before = q(data.copy())["q"]
    refit(env, add(frames(2), T.ObservationNorm(1, 2)), data, q)
    torch.testing.assert_close(q(env.transform(data["raw"]))["q"], before)


@pytest.mark.parametrize(
    "edit",
    [
        add(T.CatFrames(2, -1, ["clean"], ["history"])),
        add(T.Rename("clean", "other")),
        put(0, T.Rename("observation", "other", create_copy=True)),
    ],
)
def test_a_copy_that_only_the_critic_read_stays_hidden_from_the_actor(edit):
    noise = T.TrainingOnly(T.AddNoise(0.3, ["observation"]))
    env = batch(cartpole, [T.Rename("observation", "clean", create_copy=True), noise])
    actor, critic = make_actor_critic(env, actor_keys=["observation"], critic_keys=["clean"])
    assert check_exact(env, edit, actor, critic).unexplained == 0
    assert actor.in_keys == ["observation"] and "observation" not in critic.in_keys


def test_an_edit_of_what_actions_do_is_refused():
    env = batch(cartpole, [])
    actor, critic = make_actor_critic(env)
    with pytest.raises(ValueError, match="what the policy's actions do"):
        refit(env, add(T.Delay(2, in_keys_inv=["action"])), collect(env, actor, critic), actor)
    assert not len(env.transform)


def test_bad_arguments_are_refused_before_the_edit():
    env = TransformedEnv(cartpole())
    actor = make_actor_critic(env)[0]
    with pytest.raises(ValueError, match="keep_raw"):
        refit(env, add(frames(2)), env.rollout(9), actor)
    env.keep_raw = True
    data = env.rollout(32, break_when_any_done=False)
    with pytest.raises(TypeError, match="linear, convolutional or recurrent"):
        refit(env, add(frames(2)), data, nn.Tanh())
    with pytest.raises(TypeError, match="TensorDictModule"):
        refit(env, add(frames(2)), data, nn.Linear(4, 2))
    with pytest.raises(ValueError, match="at least 8 steps"):
        refit(env, add(frames(2)), data[:3], actor)
    assert not len(env.transform)


# In the trainer.


def at(step, edit):
    return lambda trainer: edit(trainer.env.transform) if trainer.step == step else None


@pytest.mark.parametrize(
    "options",
    [{}, {"memory": "lstm"}, {"networks": parts.recurrent_networks}, {"env": parts.cartpoles}],
)
def test_a_refitted_run_goes_on_resumes_and_exports(options, tmp_path):
    edit = lambda chain: chain.insert(0, frames(3))  # noqa: E731
    train(transform=T.VecNorm(), out=tmp_path, callback=at(32, edit), **options)
    given = {name: options.get(name) for name in ("networks", "env")}
    with Trainer.resume(tmp_path, steps=96, **given) as trainer:
        edit(trainer.env.transform)  # Before the resumed run has seen any step.
        trainer.train()
        assert trainer.env.specs["observation"].shape == (36,)
    rows = read_metrics(tmp_path)
    assert [row.get("refit_kl", 1) < 1e-6 for row in rows] == [True, False, True]
    assert group_runs([tmp_path])[0].edits == [32, 64]
    inputs = export_policy(tmp_path, tmp_path / "p.pt2", networks=given["networks"])["inputs"]
    assert inputs["observation"]["shape"] == [4]


def test_adams_state_follows_in_the_trainer():
    with Trainer(small(), transform=frames(1)) as trainer:
        trainer.update()
        actor, weight = trainer.actor, trainer.actor.body[0].weight
        old = copy.deepcopy(trainer._learner.ppo.optimizer.moments)
        trainer.env.transform[0].N = 2
        trainer.save()
        optimizer = trainer._learner.ppo.optimizer
        assert trainer.actor is actor and optimizer.moments["step"] == old["step"] > 0
        for name, moments in optimizer.moments_by_parameter().items():
            torch.testing.assert_close(moments[weight][:, 4:].flatten(), old[name][:256])
            torch.testing.assert_close(optimizer.moments[name][-65:], old[name][-65:])


BATCHES = {
    "fillers": lambda n: Opaque([lambda: Counting(length=5)] * n),
    "behind a chain": lambda n: TransformedEnv(SerialEnv(n, Counting), T.VecNorm()),
    "on tensors": lambda n: on_tensors(TransformedEnv(TensorEnv(Counters(lengths=[3] * n)))),
    **{mode.value: lambda n, mode=mode: Counters(mode, [5] * n) for mode in MODES},
}


@pytest.mark.parametrize("name", BATCHES)
def test_any_batch_is_refitted(name):
    edit = at(32, lambda chain: chain.append(frames(2)))
    assert train(env=BATCHES[name], callback=edit, steps=32).metrics["refit_kl"] < 1e-6


def test_an_added_group_splits_the_shared_convolutions_and_the_run_loads(tmp_path):
    def make(n):
        return SerialEnv(n, pictures)

    def edit(trainer):
        if trainer.step == 32:
            trainer.env.transform.append(T.StepCounter(step_count_key="critic"))
        else:
            trainer.env.transform.pop()

    trainer = train(env=make, refit_max_kl=1, callback=edit, out=tmp_path)
    with Trainer.resume(tmp_path, env=make) as resumed:
        assert resumed.actor.encoder is not resumed.critic.encoder
        torch.testing.assert_close(resumed.actor.state_dict(), trainer.actor.state_dict())


def test_a_refused_edit_leaves_the_run_as_it_was(tmp_path, capsys):
    chain = tmp_path / "chain.json"
    chain.write_text(json.dumps([{"type": "ClipTransform", "low": 0, "high": 0}]))
    words = f"train CartPole-v1 --steps 2048 --out {tmp_path}/run --chain-at 1024 {chain}"
    assert main([*words.split(), "--refit-max-kl", "1e-9"]) == 1
    assert "raise refit_max_kl" in capsys.readouterr().err
    with Trainer.resume(tmp_path / "run") as trainer:
        assert trainer.step == 1024 and isinstance(trainer.env.transform[0], T.VecNorm)
        assert "refit_kl" not in trainer.train()
    assert main([*words.replace("/run", "/other").split(), "--refit-steps", "0"]) == 0
    assert "Refitted the networks at step 1,024: 100.0% of an input" in capsys.readouterr().out
    assert read_metrics(tmp_path / "other")[0]["refit_unexplained"] == 1
    assert load_policy(tmp_path / "other").act(np.zeros(4, np.float32)) in (0, 1)


def test_without_refitting_a_misfit_names_the_option():
    with pytest.raises(ValueError, match="refit=False, or --no-refit"):
        train(callback=at(32, add(frames(2))), refit=False)


def test_a_schedule_needs_no_refit_and_refit_alone_changes_nothing():
    def run(**options):
        noise = T.AddNoise(0.0)
        schedule = lambda trainer: setattr(noise, "std", trainer.step / 100)  # noqa: E731
        return train(
            transform=T.Compose(noise, T.VecNorm()), callback=schedule, steps=96, **options
        )

    plain, refitting = run(refit=False), run()
    assert "refit_kl" not in refitting.metrics
    torch.testing.assert_close(
        refitting.actor.state_dict(), plain.actor.state_dict(), rtol=0, atol=0
    )


def test_networks_of_a_fixed_size_are_refused():
    def fixed(specs):
        return parts.linear_networks(cartpole().specs)

    with pytest.raises(ValueError, match="take their sizes from the specs"):
        train(networks=fixed, callback=at(32, add(frames(2))))
