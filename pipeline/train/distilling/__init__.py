"""Teaching networks what a teacher would do, in the states that they reach themselves.

The student learns first from the teacher's steps, and then in up to 20 rounds of its own in the
run's envs, which afterwards begin new episodes. Up to 1 GiB of its inputs is kept.

The teacher's actions go toward the env as far as the two chains differ, and come back through
``encode``. A lag shifts them in time, so the student learns to act ahead. It takes over how far the
teacher explores, or under a function keeps its ``initial_std``. The critic is fitted to the
teacher's values, or to the student's returns if the rewards were edited too.

Each return is measured on separate envs, for about a tenth of the budget and at most 32 episodes,
or one in each of those envs.
"""

__all__: list[str] = []
