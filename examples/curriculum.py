"""A curriculum on CartPole: a callback edits the running chain as the policy improves.

Episodes start short, so that early data is mostly about catching the pole. Each time the policy
nearly fills them, they get twice as long. After the last stage the limit goes away.
"""

import argparse
import statistics

from pipeline.train import TrainConfig, Trainer, evaluate
from pipeline.transforms import Compose, Exclude, RewardNorm, StepCounter, VecNorm

FIRST_LIMIT, LAST_LIMIT = 25, 400


def lengthen_episodes(trainer: Trainer) -> None:
    chain, recent = trainer.env.transform, trainer.metrics["mean_return"]
    if not isinstance(chain[0], StepCounter) or (recent or 0) < 0.8 * chain[0].max_steps:
        return
    if chain[0].max_steps < LAST_LIMIT:
        chain[0].max_steps *= 2
        print(f"Step {trainer.step:,}: episodes now last up to {chain[0].max_steps} steps.")
    else:
        del chain[:2]
        print(f"Step {trainer.step:,}: episodes now have only the env's own limit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000, help="env steps to train for")
    config = TrainConfig("CartPole-v1", steps=parser.parse_args().steps)
    # The count is kept from the policy, so the networks still fit once the counter is gone.
    chain = Compose(StepCounter(FIRST_LIMIT), Exclude("step_count"), VecNorm(), RewardNorm(clip=10))
    with Trainer(config, transform=chain) as trainer:
        trainer.train(lengthen_episodes)
        returns = evaluate(trainer.env, trainer.actor, episodes=16, seed=0)
    print(f"Mean return after {trainer.step:,} steps: {statistics.fmean(returns):.1f}")


if __name__ == "__main__":
    main()
