"""How each library trains on a row of ``run_rows``.

A contestant is ``train(row, tick)``. Once a cycle, always at the same point of it, it calls
``tick(frames, count)``, where ``count()`` gives its updates so far; or ``count`` is None, if the library
shows none. It trains until ``tick`` raises.

Each one imports its library itself, because RLtools refuses to share a process with torch.
"""

import importlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import run_rows

# More frames than anyone reaches.
_ENDLESS = 10**9


def train_recipe(row, **changes):
    """Train the row's rlrs recipe without evaluations. ``changes`` go to its ``Settings``."""
    options = {"hidden": (row.cells, row.cells), "batch_size": row.batch_size, "lr": row.lr}
    options |= {"gamma": row.gamma, "frames_per_batch": row.cycle_frames}
    if row.algorithm != "ppo":
        options |= {"capacity": run_rows.CAPACITY, "random_frames": row.random_frames, "n_step": 1}
        options["samples_per_frame"] = row.batch_size * row.updates_per_frame
    options |= {
        "dqn": {
            "eps_frames": row.untimed_frames,
            "eps_end": run_rows.DQN_EPS_END,
            "target_every": run_rows.DQN_TARGET_EVERY,
        },
        "ppo": {"envs": run_rows.PPO_ENVS, "epochs": run_rows.PPO_EPOCHS, "lmbda": run_rows.PPO_LAMBDA},
        "sac": {"tau": run_rows.TAU},
        "td3": {"tau": run_rows.TAU, "actor_every": run_rows.TD3_ACTOR_EVERY, "noise": run_rows.TD3_NOISE},
    }[row.algorithm]
    recipe = importlib.import_module(f"rlrs.recipes.{row.algorithm}")
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"frames": _ENDLESS, "eval_every": _ENDLESS, "progress": False, "folder": Path(folder)}
        recipe.train(recipe.Settings(row.env, **options | quiet | changes))


def rlrs(row, tick, **changes):
    from rlrs.recipes import Run

    advance = Run.advance

    def advance_and_tick(run, frames):
        advance(run, frames)
        tick(frames, lambda: run.updates)

    with mock.patch.object(Run, "advance", advance_and_tick):
        train_recipe(row, **changes)


def _baselines_options(row, env):
    """The arguments that SB3 and SBX share. Their activations are the recipes': tanh for PPO, else ReLU."""
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    options = {"policy_kwargs": {"net_arch": [row.cells, row.cells]}, "batch_size": row.batch_size}
    options |= {"learning_rate": row.lr, "gamma": row.gamma, "seed": 0, "device": "cpu"}
    if row.algorithm == "ppo":
        steps = row.cycle_frames // run_rows.PPO_ENVS
        return options | {
            "n_steps": steps,
            "n_epochs": run_rows.PPO_EPOCHS,
            "gae_lambda": run_rows.PPO_LAMBDA,
        }
    options |= {"buffer_size": run_rows.CAPACITY, "learning_starts": row.random_frames}
    options |= {"train_freq": row.cycle_frames, "gradient_steps": row.cycle_updates}
    if row.algorithm == "dqn":
        # They skip the network for a random action, so ε has reached its end when the clock starts.
        options["exploration_fraction"] = row.untimed_frames / _ENDLESS
        options["exploration_final_eps"] = run_rows.DQN_EPS_END
        return options | {"target_update_interval": round(run_rows.DQN_TARGET_EVERY / row.updates_per_frame)}
    if row.algorithm == "td3":
        ones = np.ones(env.action_space.shape)
        options["action_noise"] = NormalActionNoise(0 * ones, run_rows.TD3_NOISE * ones)
        options["policy_delay"] = run_rows.TD3_ACTOR_EVERY
    return options | {"tau": run_rows.TAU}


def _baselines(package, row, tick, optimizer_steps):
    """``optimizer_steps(policy)`` gives the steps of the critic's optimizer, and of the actor's if any."""
    import gymnasium
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    env = DummyVecEnv(
        [lambda: gymnasium.make(row.env)] * (run_rows.PPO_ENVS if row.algorithm == "ppo" else 1)
    )
    model = getattr(package, row.algorithm.upper())("MlpPolicy", env, **_baselines_options(row, env))
    model.set_logger(Logger(None, []))

    def count():
        critic, actor = optimizer_steps(model.policy)
        every = run_rows.TD3_ACTOR_EVERY if row.algorithm == "td3" else 1
        assert actor is None or actor == critic // every, f"{actor} actor updates for {critic} of the critic"
        return critic

    class Tick(BaseCallback):
        def _on_rollout_start(self):
            tick(model.num_timesteps, count)

        def _on_step(self):
            return True

    model.learn(_ENDLESS, Tick(), log_interval=None)


def sb3(row, tick):
    import stable_baselines3

    def steps(part):
        return int(next(iter(part.optimizer.state.values()))["step"])

    def optimizer_steps(policy):
        if row.algorithm in ("dqn", "ppo"):
            return steps(policy), None
        return steps(policy.critic), steps(policy.actor)

    _baselines(stable_baselines3, row, tick, optimizer_steps)


def sbx(row, tick):
    import sbx

    def optimizer_steps(policy):
        critic = policy.vf_state if row.algorithm == "ppo" else policy.qf_state
        return int(critic.step), None if row.algorithm == "dqn" else int(policy.actor_state.step)

    _baselines(sbx, row, tick, optimizer_steps)


def rltools(row, tick):
    """It shows no count of updates. With intervals of 1, a step of its loop is one frame and one update."""
    # Without this it would fall back on a slower library in silence.
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"
    import gymnasium
    import numpy as np
    from rltools import SAC

    def make_env():
        env = gymnasium.make(row.env)
        env.reset(seed=0)
        if (env.action_space.high == 1).all():
            return env
        return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    options = {"GAMMA": row.gamma, "OPTIMIZER_ALPHA": row.lr, "N_WARMUP_STEPS": row.random_frames}
    options |= {"STEP_LIMIT": _ENDLESS, "REPLAY_BUFFER_CAP": run_rows.CAPACITY}
    for part in ("ACTOR", "CRITIC"):
        # Its count of layers includes the output.
        options |= {f"{part}_HIDDEN_DIM": row.cells, f"{part}_NUM_LAYERS": 3}
        options |= {f"{part}_BATCH_SIZE": row.batch_size, f"{part}_TRAINING_INTERVAL": 1}
        options[f"{part}_POLYAK"] = 1 - run_rows.TAU
    # It keeps one compiled module for each name, in the temporary directory.
    name = row.env.replace("-", "_")
    state = SAC(make_env, interface_name=name, enable_evaluation=False, **options).State(0)
    for frames in range(1, _ENDLESS):
        state.step()
        tick(frames, None)
