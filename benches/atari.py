"""Random play of Atari games as DQN sees it: grey, the brighter of two frames in four, and 84 × 84."""

import ale_py
import gymnasium
import numpy as np
from tensordict import TensorDict

import rlrs.data

GAMES = ["Pong", "Breakout", "Seaquest", "MsPacman"]
gymnasium.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def _averaging(size):
    return np.repeat(np.eye(size, dtype=np.float32), 84, 0).reshape(84, size, size).mean(1)


_ROWS, _COLUMNS = _averaging(210), _averaging(160).T


def _shrink(screen):
    return np.rint(_ROWS @ screen.astype(np.float32) @ _COLUMNS).astype(np.uint8)


def play(game, seed=0):
    """Yields steps for ever, each a dict of arrays."""
    env = gymnasium.make(f"ALE/{game}-v5", frameskip=1, obs_type="grayscale")
    env.action_space.seed(seed)
    pixels, episode = _shrink(env.reset(seed=seed)[0]), seed << 32
    while True:
        action, screens, reward, ended, cut = env.action_space.sample(), [], 0.0, False, False
        while len(screens) < 4 and not (ended or cut):
            screen, gain, ended, cut, _ = env.step(action)
            screens, reward = [*screens, screen], reward + gain
        after = {"pixels": _shrink(np.max(screens[-2:], 0)), "reward": np.float32([reward])}
        after |= {
            "done": np.array([ended or cut]),
            "terminated": np.array([ended]),
            "truncated": np.array([cut]),
        }
        yield {"pixels": pixels, "action": np.int64(action), "episode": np.int64(episode), "next": after}
        pixels, episode = (
            (_shrink(env.reset()[0]), episode + 1) if ended or cut else (after["pixels"], episode)
        )


def stack(steps):
    def join(items):
        return (
            {key: join([item[key] for item in items]) for key in items[0]}
            if type(items[0]) is dict
            else np.stack(items)
        )

    return TensorDict(join(steps), [len(steps)])


def compressed_buffer(capacity):
    return rlrs.data.TensorDictPrioritizedReplayBuffer(
        alpha=0.7,
        beta=0.5,
        storage=rlrs.data.LazyTensorStorage(capacity),
        n_step=3,
        gamma=0.99,
        store_once=["pixels"],
        frame_stack={"pixels": 4},
        compress=["pixels"],
    )
