"""Tensors stay on their device."""

import pytest
import torch

from pipeline import transforms as T
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv, check_env_specs
from pipeline.objectives import GAE, ClipPPOLoss, KLPENPPOLoss, PPOLoss
from pipeline.train import TrainConfig, Trainer, load_policy, make_actor_critic
from tests.devices import cpu_and_gpu
from tests.tensor_toys import Counters
from tests.toys import assert_same

pytestmark = cpu_and_gpu()


def pendulums(device, cast=False):
    chain = T.Compose(T.ActionClip(), T.VecNorm(), T.CatFrames(3, -1), T.RewardNorm(clip=10))
    chain.extend([T.StepCounter(7), T.RewardSum()])
    if cast:
        chain.insert(0, T.DeviceCastTransform(device))
    batch = SerialEnv(3, lambda: GymEnv("Pendulum-v1", device=None if cast else device))
    env = TransformedEnv(batch, chain, keep_raw=not cast)
    env.set_seed(0)
    return env


def devices(data):
    return {value.device for value in data.values(True, True)}


@pytest.mark.parametrize("cast", [False, True], ids=["from the env", "from the chain"])
def test_a_chain_keeps_its_data_on_the_device_and_gives_the_cpus_values(device, cast):
    def policy(root):
        return root.set("action", root["observation"][..., :1] * 3)

    env = pendulums(device, cast)
    data, expected = (
        each.rollout(20, policy, break_when_any_done=False)
        for each in (env, pendulums("cpu", cast))
    )
    assert devices(data) == devices(env.rand_step(env.reset())) == {torch.device(device)}
    assert_same(data.cpu(), expected, rtol=1e-3, atol=1e-3)
    check_env_specs(env)


@pytest.mark.parametrize("kind", [PPOLoss, ClipPPOLoss, KLPENPPOLoss])
def test_replay_advantages_and_losses_stay_on_the_device(device, kind):
    env = pendulums(device)
    actor, critic = make_actor_critic(env)
    data = GAE(0.99, 0.95, critic)(env.rollout(20, actor, break_when_any_done=False))
    losses = kind(actor, critic).to(device)(data)
    replayed = env.transform(data["raw"])
    assert devices(data) == devices(losses) == devices(replayed) == {torch.device(device)}
    (losses["loss_objective"] + losses["loss_critic"]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in actor.parameters())


def test_a_run_on_the_device_resumes_and_deploys_on_the_cpu(device, tmp_path):
    with Trainer(TrainConfig("CartPole-v1", steps=64, envs=2, device=device, out=tmp_path)) as run:
        run.train()
    with Trainer.resume(tmp_path, steps=128, device="cpu") as run:
        assert run.train()["step"] == 128
    assert load_policy(tmp_path).act([0.0, 0.0, 0.0, 0.0]) in (0, 1)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_compiled_run_on_a_tensor_simulator_learns_what_a_plain_one_does(device, memory):
    metrics, config = [], {"steps": 48, "envs": 4, "rollout_steps": 4, "epochs": 2}
    config |= {"memory": memory, "hidden_sizes": (4,), "target_kl": 1e3}
    config |= {"memory_size": 4} if memory else {}
    for compile in False, device != "cpu":  # Other tests compile on the CPU.
        make = lambda n: Counters(lengths=[3] * n, device=device)  # noqa: E731
        with Trainer(TrainConfig("Counters", compile=compile, **config), env=make) as run:
            metrics.append(run.train())
        assert {each.device for each in run.actor.parameters()} == {torch.device(device)}
    assert set(metrics[1]["returns"]) == {6}
    # Compiled code draws other actions, on which these rewards do not depend.
    assert metrics[1]["loss_critic"] == pytest.approx(metrics[0]["loss_critic"], rel=0.05)
