"""MAPPO on VMAS's navigation, here and in TorchRL: `python -m benchmarks.vmas_navigation`.

The settings are those of TorchRL's multi-agent PPO tutorial. Both learners take their updates in
turns, and both are judged by the same episodes, with their most likely actions.
"""

import argparse
import statistics
import time
import warnings

import torch
import vmas
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    NormalParamExtractor,
    TensorDictModule,
    set_interaction_type,
)
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector

from pipeline.train import TrainConfig, Trainer
from pipeline.transforms import Compose

SCENARIO = {"max_steps": 100, "n_agents": 3}
WORLDS, LENGTH, UPDATES, EPOCHS, MINIBATCH = 60, 100, 5, 30, 400
RATE, GAMMA, LMBDA, ENTROPY, WIDTH = 3e-4, 0.99, 0.9, 1e-4, 256
SEEN, ACTION, VALUE = (("agents", name) for name in ("observation", "action", "state_value"))


def our_learner(seed, compile):
    """Return a function that makes one update, and the policy."""
    config = TrainConfig(
        "vmas/navigation",
        seed=seed,
        env_kwargs=SCENARIO,
        envs=WORLDS,
        rollout_steps=LENGTH,
        epochs=EPOCHS,
        minibatch_size=MINIBATCH * SCENARIO["n_agents"],
        learning_rate=RATE,
        anneal=False,
        gamma=GAMMA,
        lmbda=LMBDA,
        entropy_coeff=ENTROPY,
        critic_coeff=1.0,
        max_grad_norm=1.0,
        hidden_sizes=(WIDTH, WIDTH),
        initial_std=1.0,
        squash=True,
        critic_keys=["state"],
        compile=compile,
    )
    trainer = Trainer(config, transform=Compose())
    return trainer.update, lambda x: trainer.actor(
        TensorDict(observation=x, batch_size=x.shape[:2])
    )["action"]


def torchrl_learner(seed):
    torch.manual_seed(seed)
    env = envs.VmasEnv("navigation", num_envs=WORLDS, seed=seed, **SCENARIO)

    def layers(outputs, centralized):
        inputs, agents = env.observation_spec[SEEN].shape[-1], env.n_agents
        shape = {"depth": 2, "num_cells": WIDTH, "share_params": True}
        return modules.MultiAgentMLP(inputs, outputs, agents, centralized=centralized, **shape)

    moments = [("agents", "loc"), ("agents", "scale")]
    network = torch.nn.Sequential(layers(4, False), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, [SEEN], moments),
        in_keys=moments,
        out_keys=[ACTION],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    critic = TensorDictModule(layers(1, True), [SEEN], [VALUE])
    loss = objectives.ClipPPOLoss(actor, critic, entropy_coeff=ENTROPY)
    flags = {name: ("agents", name) for name in ("done", "terminated")}
    loss.set_keys(reward=env.reward_key, action=ACTION, value=VALUE, **flags)
    loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=GAMMA, lmbda=LMBDA)
    optimizer = torch.optim.Adam(loss.parameters(), RATE)
    batches = iter(Collector(env, actor, frames_per_batch=WORLDS * LENGTH))

    def update():
        data = next(batches)
        following = data["next"]
        for name, key in flags.items():
            following[key] = following[name][..., None].expand_as(following[env.reward_key])
        with torch.no_grad():
            loss.value_estimator(data, params=loss.critic_network_params)
        steps = data.reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(steps)).split(MINIBATCH):
                terms = loss(steps[rows])
                optimizer.zero_grad()
                sum(terms[f"loss_{x}"] for x in ("objective", "critic", "entropy")).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
                optimizer.step()

    return update, lambda x: actor(TensorDict({SEEN: x}, x.shape[:1]))[ACTION]


@torch.no_grad()
@set_interaction_type(InteractionType.DETERMINISTIC)
def mean_return(policy, worlds=500):
    """Play one episode in each world of VMAS itself."""
    env = vmas.make_env("navigation", worlds, seed=1000, clamp_actions=True, **SCENARIO)
    seen, total, running = env.reset(), torch.zeros(worlds), torch.ones(worlds, dtype=torch.bool)
    while running.any():
        seen, rewards, done, _ = env.step(list(policy(torch.stack(seen, 1)).unbind(1)))
        total += torch.stack(rewards).mean(0) * running
        running &= ~done
    return float(total.mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--updates", type=int, default=UPDATES)
    parser.add_argument("--compile", action="store_true", help="train ours with compile=True")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    results = {"pipeline": [], "TorchRL": []}
    for seed in options.seeds:
        learners = {
            "pipeline": our_learner(seed, options.compile),
            "TorchRL": torchrl_learner(seed),
        }
        seconds = dict.fromkeys(learners, 0.0)
        for _ in range(options.updates):
            for name, (update, _) in learners.items():
                start = time.perf_counter()
                update()
                seconds[name] += time.perf_counter() - start
        for name, (_, policy) in learners.items():
            results[name].append((mean_return(policy), seconds[name]))
            print(
                f"{name}, seed {seed}: return {results[name][-1][0]:.2f} in {seconds[name]:.0f} s",
                flush=True,
            )
    times = {}
    for name, runs in results.items():
        returns, times[name] = map(statistics.fmean, zip(*runs))
        print(f"{name}: mean return {returns:.2f} in {times[name]:.0f} s")
    print(f"Speed-up: {times['TorchRL'] / times['pipeline']:.2f}")


if __name__ == "__main__":
    main()
