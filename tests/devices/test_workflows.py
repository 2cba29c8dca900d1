"""What users do on a device, from training to recorded data, gives what it gives on the CPU."""

import contextlib

import pytest
import torch

from pipeline import transforms as T
from pipeline.data import ReplayBuffer, cat, split, stack
from pipeline.envs import GymEnv, SerialEnv, TensorEnv, TransformedEnv, VmasEnv, to_gymnasium
from pipeline.objectives import n_step_transitions, reward_to_go, trajectory_ids
from pipeline.testing import check_transform
from pipeline.train import Trainer, evaluate, export_policy, main, make_actor_critic, refit
from tests import devices
from tests.devices import GPU
from tests.tensor_toys import MODES, Counters, Scripted, play
from tests.toys import assert_same
from tests.train import parts
from tests.train.worlds import Masked, small

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["float64", pytest.param("no float64", marks=pytest.mark.stand_in)])
def any_device(request):
    lacks = request.param == "no float64"
    with devices.stand_in.without_float64() if lacks else contextlib.nullcontext():
        yield request.param


def stack_frames_once(trainer):
    chain = trainer.env.transform
    if not any(isinstance(each, T.CatFrames) for each in chain):
        chain.append(T.CatFrames(2, -1, "policy" if "policy" in trainer.env.specs else None))


def train_edit_resume_and_export(folder, config, edit=stack_frames_once, **given):
    with Trainer(config, **given) as trainer:
        before = [each.clone() for each in trainer.critic.parameters()]
        metrics = trainer.train(edit)
        assert {each.device for each in trainer.actor.parameters()} == {torch.device(GPU)}
        assert not before[-1].equal([*trainer.critic.parameters()][-1])
        assert len(evaluate(trainer.env, trainer.actor, 2)) == 2
    given.pop("transform", None)
    with Trainer.resume(folder, steps=config.steps + 32, **given) as trainer:
        assert trainer.train()["step"] == config.steps + 32
    export_policy(folder, folder / "policy.pt2", networks=given.get("networks"))
    return metrics


RUNS = {
    "plain": ("CartPole-v1", {"target_kl": 0.01, "clip_value": 0.2}),
    "float64 observations": ("Hopper-v5", {"squash": True, "log_info": ["x_velocity"]}),
    "memory": ("CartPole-v1", {"memory": "lstm", "memory_size": 4}),
    "masks": ("Masked-v0", {"env_kwargs": {"counts": (2, 3)}}),
    "dicts": ("Mixed-v0", {}),
    "images": ("Camera-v0", {}),
    "workers": ("CartPole-v1", {"workers": 1}),
    "agents": ("mpe2:mpe/simple_spread-v4", {"env_kwargs": {"max_cycles": 5}}),
}


@pytest.mark.parametrize("name", RUNS)
def test_networks_on_the_device_train_on_envs_on_the_host(name, any_device, tmp_path):
    env_id, options = RUNS[name]
    if ":" in env_id:
        module, env_id = env_id.split(":")
        pytest.importorskip(module)
    config = small(env_id, device=GPU, out=tmp_path, eval_every=32, eval_episodes=2, **options)
    edit = None if name in ("dicts", "images") else stack_frames_once
    assert "eval_return" in train_edit_resume_and_export(tmp_path, config, edit)
    assert main(["eval", str(tmp_path), "--episodes", "1"]) == 0


@pytest.mark.parametrize(("where", "memory"), [("host", "gru"), ("device", None)])
def test_a_policy_on_the_device_is_distilled(where, memory, tmp_path):
    def make(n):
        return TensorEnv(Counters(lengths=[5] * n, device=GPU if where == "device" else "cpu"))

    def controller(root):
        return root.set("action", torch.full_like(root["observation"], 0.45))

    sizes = {
        "device": GPU,
        "refit_steps": 300,
        "memory": memory,
        "memory_size": 8 if memory else 64,
    }
    with Trainer(
        small("counters", out=tmp_path, **sizes), env=make, start_from=controller
    ) as trainer:
        trainer.save()
    flip = T.UnaryTransform([], in_keys_inv=["action"], fn=torch.neg, inv_fn=torch.neg)
    edits = [flip], [T.ActionSmoothing(0.9), T.Delay(1, [], ["action"])], [T.ActionDiscretizer(9)]
    with Trainer(small("counters", **sizes), env=make, start_from=tmp_path) as trainer:
        for members in edits:
            trainer.env.transform[:] = [*members, T.LastAction()]
            trainer.save()
        assert trainer.update()["refit_return_after"] == 15
        assert (trainer.actor.get_dist(trainer.env.reset().to(GPU)).mode == 6).all()  # 0.33 to 0.56


def test_a_users_networks_train_on_the_device(any_device, tmp_path):
    config = small(device=GPU, out=tmp_path)
    train_edit_resume_and_export(tmp_path, config, networks=parts.recurrent_networks)


@pytest.mark.parametrize("mode", MODES)
def test_a_run_follows_its_simulator_to_the_device(mode, tmp_path):
    def make(n):
        return Scripted(Masked(), mode, GPU, rows=n)

    config = small("scripted", out=tmp_path, eval_every=32, eval_episodes=2, memory="gru")
    assert "eval_return" in train_edit_resume_and_export(tmp_path, config, env=make)


def test_logged_info_and_replaced_values_are_counted_on_the_device():
    def metrics(device):
        def make(n):
            return Counters(lengths=[3] * n, device=device, poison=12)

        config = small("Counters", log_info=["t"])
        with Trainer(config, env=make, transform=T.ReplaceNonFinite()) as trainer:
            found = trainer.update()
        return [found[name] for name in ("info/t", "non_finite", "returns")]

    assert metrics(GPU) == metrics("cpu")


def test_a_resumed_run_draws_what_the_device_would_have_drawn_next(tmp_path):
    with Trainer(small(device=GPU, out=tmp_path)) as trainer:
        trainer.train()
        expected = torch.rand(3, device=GPU)
    with Trainer.resume(tmp_path):
        assert torch.rand(3, device=GPU).equal(expected)


@pytest.mark.stand_in
def test_an_update_waits_no_more_often_for_more_steps_or_minibatches():
    def reads(**sizes):
        def make(n):
            return Counters(lengths=[3] * n, device=GPU)

        with Trainer(small("Counters", steps=999, target_kl=0.01, **sizes), env=make) as trainer:
            trainer.update()
            devices.stand_in.counts.clear()
            trainer.update()
            return devices.stand_in.counts["reads"]

    assert 0 < reads(rollout_steps=8, epochs=1) == reads(rollout_steps=32, epochs=3)


def robot(device, *more, **options):
    chain = T.Compose(T.ActionScaling(), T.VecNorm(), T.CatFrames(2, -1), T.RewardNorm(), *more)
    return TransformedEnv(TensorEnv(Counters(device=device, **options)), chain, keep_raw=True)


def on_both(function):
    """Return what a function of a device gives for the GPU and for the CPU."""
    return function(GPU), function("cpu")


def test_recorded_data_on_the_device_is_transformed_stored_and_joined():
    def results(device):
        env = robot(device, lengths=(3, 4))
        data = play(env, 9)
        buffer = ReplayBuffer(99, transform=env.transform.clone().cpu(), seed=0)
        buffer.extend(data["raw"])
        replayed = env.transform(data["raw"])
        found = {"replayed": replayed, "inverted": env.transform.inv(data.select("action"))}
        found |= {"joined": cat(split(replayed, 1)), "stacked": stack([replayed, replayed])[0]}
        found |= {"n_step": n_step_transitions(replayed, 2, 0.9)}
        found |= {"returns": reward_to_go(replayed, 0.9), "ids": trajectory_ids(replayed)}
        return {name: x.cpu() for name, x in found.items()} | {"sample": buffer.sample(5)}

    actual, expected = on_both(results)
    for name in expected:
        compare = torch.testing.assert_close if torch.is_tensor(actual[name]) else assert_same
        compare(actual[name], expected[name], rtol=1e-4, atol=1e-5)


def test_a_chain_on_the_device_is_summarised_and_profiled():
    def summary(device):
        env = robot(device)
        env.set_seed(0)
        assert len(env.profile(3)) == 6
        env = robot(device)
        env.set_seed(0)
        return str(env.summarize(20))

    actual, expected = on_both(summary)
    assert actual == expected


def test_the_laws_can_be_checked_on_the_device():
    env = TensorEnv(Counters(lengths=(3, 4), device=GPU))
    check_transform(T.Compose(T.VecNorm(), T.CatFrames(2, -1)), env, steps=8)


def test_gymnasium_gets_arrays_from_a_device():
    def observations(device):
        env = to_gymnasium(robot(device))
        first, actions = env.reset(seed=0)[0], env.action_space.sample()
        return [first, *(env.step(actions)[0] for _ in range(4))]

    torch.testing.assert_close(*on_both(observations), rtol=1e-4, atol=1e-5)


def test_a_loop_of_ones_own_refits_and_exports_on_the_device(tmp_path):
    env = robot(GPU, lengths=(5, 7))
    actor, critic = make_actor_critic(env)
    data = play(env, 80, policy=actor)
    edit = lambda chain: chain.__setitem__(2, T.CatFrames(3, -1))  # noqa: E731
    assert refit(env, edit, data, actor, critic).kl < 1e-6
    assert export_policy(env, tmp_path / "policy.pt2", policy=actor)["inputs"]["observation"]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Mixed-v0"])
def test_an_env_on_the_host_takes_actions_from_the_device(env_id, any_device):
    def rollout(device):
        env = TransformedEnv(SerialEnv(2, lambda: GymEnv(env_id)), T.LastAction(), keep_raw=True)

        def policy(root):
            return root.update(env.rand_action().select(*env.specs.action_keys).to(device))

        return play(env, 30, policy=policy)

    assert_same(*on_both(rollout))


def test_vmas_follows_the_networks_to_a_device_that_can_hold_it(any_device):
    options = {"env_kwargs": {"n_agents": 2, "max_steps": 5}, "critic_keys": ["state"]}
    config = small("vmas/navigation", device=GPU, steps=16, rollout_steps=8, **options)
    with Trainer(config) as trainer:
        assert trainer.train()["episodes"] == 2
        assert str(trainer.env.device) == (GPU if any_device == "float64" else "cpu")


def test_vmas_on_the_device_has_random_numbers_of_its_own():
    def episodes(meanwhile):
        env = VmasEnv("navigation", 2, GPU, n_agents=2)
        first = env.reset(seed=0)["observation"]
        meanwhile()
        return [first, env.reset()["observation"]]

    torch.manual_seed(0)
    expected = torch.rand(3, device=GPU)
    torch.manual_seed(0)
    undisturbed = episodes(lambda: None)
    assert torch.rand(3, device=GPU).equal(expected)
    torch.testing.assert_close(episodes(lambda: torch.rand(3, device=GPU)), undisturbed)


@pytest.mark.stand_in
@pytest.mark.parametrize(
    "start",
    [
        lambda: TensorEnv(Counters(device=GPU)),
        lambda: GymEnv("CartPole-v1", device=GPU),
        lambda: VmasEnv("navigation", 2, GPU),
        lambda: T.DeviceCastTransform(GPU),
        lambda: T.VecNorm()(GymEnv("CartPole-v1").rollout(2).to(GPU)),
    ],
)
def test_a_device_without_float64_is_refused_at_the_start_with_the_way_out(start):
    refusal = pytest.raises(ValueError, match="no float64.*on the CPU.*device='standin'")
    with devices.stand_in.without_float64(), refusal:
        start()
