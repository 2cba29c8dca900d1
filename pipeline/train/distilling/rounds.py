"""The rounds of distilling: the student plays, the teacher answers, and the student learns."""

from __future__ import annotations

import math

import torch

from pipeline.engine.modes import evaluating
from pipeline.envs import EnvBase
from pipeline.keys import RAW
from pipeline.train.defaults import ResolvedConfig
from pipeline.train.distilling.lessons import Tutor, with_memory
from pipeline.train.distilling.playing import Budget, Player
from pipeline.train.distilling.student import Student
from pipeline.train.distilling.teachers import Teacher
from pipeline.train.networks import for_networks
from pipeline.train.refits.edit import LEAST_STEPS, Edit
from pipeline.train.refits.outputs import Networks
from pipeline.train.refits.raw_steps import by_row, raw_steps
from pipeline.train.refits.replays import roots_from
from pipeline.train.returns import count_worlds

_ROUNDS, _LEAST_LENGTH = 20, 32
_MOST_ELEMENTS = 2**24  # In the observations of one rollout.


def distil(
    teacher: Teacher,
    edit: Edit,
    networks: Networks,
    bare: EnvBase,
    config: ResolvedConfig,
    budget: Budget,
    steps: int,
) -> None:
    """Fit the networks to ``teacher``: first on its steps, and then on ``steps`` of their own."""
    ranks, device = budget.ranks, next(networks[0].parameters()).device
    player = Player(bare, edit.chains.new(), networks, budget)
    specs, rows = player.env.specs, bare.batch_size.numel()
    time = max(steps // (count_worlds(bare) * ranks.size), 1)
    sequence = min(config.rollout_steps, edit.old_steps.shape[1], time, _longest_rollout(player))
    rounds = _rollout_lengths(time, sequence, _longest_rollout(player))
    samples = edit.old_steps.numel() + rows * time
    student = Student(networks, config, ranks, specs, sequence, samples)
    tutor = Tutor(teacher, edit, bare.batch_size, device)

    # The teacher's own steps are many, and teach least.
    passes = student.passes * rows / student.size
    counts = [math.ceil(passes * sum(each)) for each in (*rounds[:1], *rounds)]

    def learn(count: int) -> None:
        student.study(count, sum(counts), lambda: budget.spend(0))

    roots = roots_from(edit.chains.plan_of(edit.chains.new(), networks), edit.new_steps)
    with evaluating(networks):
        roots = with_memory(for_networks(roots, device), edit.new_steps, networks)
    student.add(roots, tutor.of_own_steps())
    learn(counts[0])
    for lengths, count in zip(rounds, counts[1:]):
        for length in lengths:
            rollout = player.play(length, student.ppo.explorer(player.env))
            data = by_row(for_networks(rollout.exclude(RAW), device))
            student.add(data, tutor.of_students_steps(raw_steps(rollout, specs)))
            if lengths is not rounds[-1]:  # The last round is to fit what stays.
                student.ppo.update_batch_norms(data)
        learn(count)
    student.finish()


def _longest_rollout(player: Player) -> int:
    env = player.env
    every = [
        specs[key] for specs in (env.specs, env.base_env.specs) for key in specs.observation_keys
    ]
    elements = env.batch_size.numel() * sum(spec.shape.numel() for spec in every)
    return max(_MOST_ELEMENTS // elements, LEAST_STEPS)


def _rollout_lengths(time: int, sequence: int, longest: int) -> list[list[int]]:
    """Split the time of each env into rounds of rollouts, which hold whole sequences."""
    count = min(_ROUNDS, time // sequence, max(time // _LEAST_LENGTH, 1))
    most = longest // sequence
    rounds = torch.arange(time // sequence).tensor_split(count)
    return [[len(each) * sequence for each in sequences.split(most)] for sequences in rounds]
