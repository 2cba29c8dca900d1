"""The trainer's options that match those of rsl_rl."""


def settings_of(algorithm, envs, steps):
    """Take them from its ``PPO``. The networks are those that it builds by default."""
    return {
        "envs": envs,
        "rollout_steps": steps,
        "minibatch_size": envs * steps // algorithm.num_mini_batches,
        "epochs": algorithm.num_learning_epochs,
        "learning_rate": algorithm.learning_rate,
        "target_kl": algorithm.desired_kl,
        "gamma": algorithm.gamma,
        "lmbda": algorithm.lam,
        "clip_epsilon": algorithm.clip_param,
        "clip_value": algorithm.clip_param,
        "entropy_coeff": algorithm.entropy_coef,
        "critic_coeff": algorithm.value_loss_coef,
        "max_grad_norm": algorithm.max_grad_norm,
        "activation": "elu",
        "initial_std": 1.0,
    }
