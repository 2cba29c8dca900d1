"""What each of two processes does for test_ranks.py. It leaves what it found in a file."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.train import TrainConfig, Trainer
from pipeline.train.defaults import with_defaults
from pipeline.train.ppo import PPO
from pipeline.train.ranks import Ranks
from tests.train.worlds import Wave, follow_the_wave

SMALL = {"envs": 2, "rollout_steps": 16, "minibatch_size": 16, "epochs": 2}


def update(ranks, rows):
    """Learn from these rows of one fixed rollout, in which the rows have unequal valid steps."""
    env = TransformedEnv(GymEnv("CartPole-v1", num_envs=4, max_episode_steps=30))
    torch.manual_seed(0)
    networks = make_actor_critic(env)
    env.set_seed(0)
    data = env.rollout(40, networks[0], break_when_any_done=False)
    data["next", "reward"][:2] *= 5
    data["valid"][:2, :15] = False
    config = TrainConfig("CartPole-v1", minibatch_size=999, epochs=4, target_kl=1e-4)
    ppo = PPO(*networks, with_defaults(config, env.specs), ranks)
    return ppo.update(data[rows], env.specs, 0.01), ppo.state_dict()


def state_of(trainer):
    parts = {"actor": trainer.actor, "critic": trainer.critic, "chain": trainer.env.transform}
    return {
        f"{n}.{k}": x.clone() for n, part in parts.items() for k, x in part.state_dict().items()
    }


def train(folder):
    config = TrainConfig(
        "Pendulum-v1",
        steps=256,
        out=folder,
        env_kwargs={"max_episode_steps": 8},
        eval_every=128,
        eval_episodes=1,
        **SMALL,
    )
    states, metrics, observations = [], [], []

    def note_and_edit(trainer):
        states.append(state_of(trainer))
        metrics.append(trainer.metrics)
        observations.append(trainer.env.base_env.observe()["observation"])
        if trainer.step == 128:
            own_weights = T.ModuleTransform(torch.nn.Linear(3, 3))
            trainer.env.transform.extend([own_weights, T.CatFrames(2, -1), T.VecNorm()])
            trainer.save()

    warm = TransformedEnv(GymEnv("Pendulum-v1"), T.Compose(T.ActionClip(), T.VecNorm()))
    warm.rollout(9)
    with Trainer(config, transform=warm.transform.clone()) as trainer:
        trainer.train(note_and_edit, progress=True)
        chain = trainer.env.transform
        counts = [chain[index].statistics.count("observation") for index in (1, -1)]
    return {"states": states, "metrics": metrics, "observations": observations, "counts": counts}


def distil(folder):
    """Start from a function, and then take new actions from a request."""
    config = TrainConfig("Wave-v0", steps=192, out=folder, refit_steps=3000, **SMALL)
    bins = json.dumps(T.to_config(T.Compose(T.ActionDiscretizer(21))))

    def ask(trainer):
        if trainer.step == 64 and not torch.distributed.get_rank():
            (folder / "requests").mkdir()
            (folder / "requests/1.chain").write_text(bins)
        metrics.append(trainer.metrics)

    metrics, before = [], Wave.steps
    with Trainer(config, start_from=follow_the_wave) as trainer:
        started = Wave.steps - before
        trainer.train(ask)
        return {"taught": state_of(trainer), "refits": metrics[0], "started": started}


def disagree(folder, rank):
    sweeps = {
        "seed: rank 0 has 0, and rank 1 has 1": {"seed": rank},
        "folders": {"out": folder / str(rank)},
    }
    for message, own in sweeps.items():
        with (
            pytest.warns(UserWarning, match=message),
            Trainer(TrainConfig("CartPole-v1", **own, **SMALL)) as alone,
        ):
            assert alone.update()["step"] == 32
    for out, together in (None if rank else folder / "one", None), (None, True):
        with pytest.raises(ValueError, match="seed: rank 0 has 0.*distributed=False"):
            Trainer(TrainConfig("CartPole-v1", seed=rank, out=out, **SMALL), distributed=together)
    with pytest.raises(FileExistsError, match="holds a run already"):
        Trainer(TrainConfig("CartPole-v1", out=folder))
    with (
        Trainer(TrainConfig("CartPole-v1", **SMALL)) as trainer,
        pytest.raises(ValueError, match="differ in their chains"),
    ):
        trainer.train(lambda t: rank and t.env.transform.append(T.RewardClipping(0, 1)))
    if rank:
        with Trainer(TrainConfig("CartPole-v1", **SMALL), distributed=False) as alone:
            assert alone.update()["step"] == 32


def come_alone_and_then_late(rank):
    config = TrainConfig("CartPole-v1", **SMALL)
    with mock.patch.multiple("pipeline.train.ranks", _PATIENCE=0.1, _SILENCE=0):
        for lonely in range(2):
            if rank == lonely:
                with pytest.raises(TimeoutError, match=rf"\[{1 - rank}\].*distributed=False"):
                    Trainer(config)
            torch.distributed.barrier()
        time.sleep(0.5 * rank)
        with Trainer(config, distributed=True) as trainer:
            assert trainer.update()["step"] == 64


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    found = {"update": update(Ranks(), slice(2 * rank, 2 * rank + 2)), **train(folder / "run")}
    found |= distil(folder / "taught")
    disagree(folder / "run", rank)
    come_alone_and_then_late(rank)
    torch.save(found, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
