"""Info, text, vector rewards and masks, through every environment, batch and collector."""

import contextlib
import functools
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from tensordict import TensorDict

from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import (
    Binary,
    Categorical,
    Composite,
    LazyStackStorage,
    LazyTensorStorage,
    NonTensor,
    TensorDictReplayBuffer,
    Unbounded,
)
from rlrs.envs import (
    EnvBase,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
    default_info_dict_reader,
)
from rlrs.envs.gym_like import BaseInfoDictReader
from tests.envs.toys import Walk, assert_same, general, seeded_rollout

STEPS = 8
# What stands for each entry where it is missing.
BLANKS = {"level": 0, "speed": 0.0, "won": 0.0, ("goal", "at"): [0.0, 0.0], "action_mask": [1, 1, 1]}


class Quest(gymnasium.Env):
    """Its episodes depend only on their length, and it allows one action. It reuses its info and arrays."""

    action_space = spaces.Discrete(3)
    reward_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, length=3, text=False):
        self.length, self.text, self.info, self.at = length, text, {}, np.zeros(2, np.float32)
        parts = {"x": spaces.Box(0, 99, (1,))} | ({"mission": spaces.Text(9)} if text else {})
        self.observation_space = spaces.Dict(parts)

    def observe(self, **info):
        self.at[:] = self.t, self.length
        self.info.clear()
        self.info |= info | {"goal": {"at": self.at}, "action_mask": np.int8(np.arange(3) == self.t % 3)}
        words = {"mission": "go" * (self.t % 3 + 1)} if self.text else {}
        if self.text and self.t % 2:
            self.info["note"] = f"at {self.t}"
        return {"x": np.float32([self.t])} | words, self.info

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(level=self.length)

    def step(self, action):
        assert action == self.t % 3
        self.t += 1
        done = self.t == self.length
        observation, info = self.observe(speed=self.t / 7, **({"won": True} if done else {}))
        return observation, np.float32([self.t, -self.length]), done, False, info


def flat(observation, info):
    given = {**observation, **info, ("goal", "at"): info["goal"]["at"]}
    blanks = BLANKS | ({"note": ""} if "mission" in observation else {})
    return {key: np.array(given.get(key, blanks.get(key))).tolist() for key in [*observation, *blanks]}


def bare(length, text):
    """For each key, its values in the simulator's own loop."""
    env, rows = Quest(length, text), []
    now = flat(*env.reset())
    for _ in range(STEPS):
        action = now["action_mask"].index(1)
        observation, reward, done, _, info = env.step(action)
        after = flat(observation, info)
        outcome = after | {"reward": reward.tolist(), "done": [done]}
        rows.append(now | {"action": action} | {("next", key): value for key, value in outcome.items()})
        now = flat(*env.reset()) if done else after
    return {key: [row[key] for row in rows] for key in rows[0]}


def assert_bare(steps, lengths, text):
    rows = steps.unbind(0) if steps.ndim > 1 else [steps]
    for row, length in zip(rows, lengths, strict=True):
        expected = bare(length, text)
        assert {key: row.get(key).tolist() for key in expected} == expected


def keys(text):
    return ["level", "speed", "won", "goal", "action_mask", *["note"] * text]


def quest(length=3, text=False):
    return GymWrapper(Quest(length, text), True, info_keys=keys(text))


class Own(EnvBase):
    """The same as a user's environment."""

    def __init__(self, length=3, text=False):
        super().__init__()
        self.inner = Quest(length, text)
        self.observation_spec = Composite(
            x=Unbounded(1),
            level=Unbounded((), dtype=torch.int64),
            speed=Unbounded((), dtype=torch.float64),
            won=Unbounded(()),
            goal=Composite(at=Unbounded(2)),
            action_mask=Binary(3),
            **{name: NonTensor((), example_data="") for name in ["mission", "note"] * text},
        )
        self.action_spec, self.reward_spec = Categorical(3), Unbounded(2)

    def _reset(self, tensordict):
        return self.observation_spec.encode(flat(*self.inner.reset()))

    def _step(self, tensordict):
        observation, reward, done, _, info = self.inner.step(int(tensordict["action"]))
        return self.observation_spec.encode(flat(observation, info)).update({"reward": reward, "done": done})

    def _set_seed(self, seed):
        pass


class Copies(gymnasium.Wrapper):
    """Gymnasium's own vector environments need new infos, and one number for a reward."""

    reward_space = spaces.Box(-np.inf, np.inf, ())

    def step(self, action):
        observation, reward, *flags, info = self.env.step(action)
        return observation, reward[0], *flags, pickle.loads(pickle.dumps(info))


def makers(make, text):
    return [functools.partial(make, length, text) for length in (2, 3)]


def in_turn(text):
    lengths = iter([2, 3])
    gymnasium.register("Quests-v0", lambda: Quest(next(lengths), text), disable_env_checker=True)
    try:
        return GymEnv("Quests-v0", num_envs=2, categorical_action_encoding=True, info_keys=keys(text))
    finally:
        del gymnasium.registry["Quests-v0"]


def transformed(env):
    return TransformedEnv(env, StepCounter()).append_transform(RewardSum())


ENVS = {
    "gym": lambda text: quest(3, text),
    "own": lambda text: Own(3, text),
    "transformed": lambda text: transformed(quest(3, text)),
    "general": lambda text: general(quest(3, text)),
    "in turn": in_turn,
    "serial": lambda text: SerialEnv(2, makers(quest, text)),
    "serial, unbuffered": lambda text: SerialEnv(2, makers(quest, text), use_buffers=False),
    "serial of own": lambda text: SerialEnv(2, makers(Own, text)),
    "transformed serial": lambda text: transformed(SerialEnv(2, makers(quest, text))),
    "serial of transformed": lambda text: SerialEnv(2, makers(lambda *args: transformed(quest(*args)), text)),
    "parallel": lambda text: ParallelEnv(2, makers(quest, text), mp_start_method="fork"),
}
with_text = pytest.mark.parametrize("text", [False, True])


def legal(td):
    return td.set("action", td["action_mask"].argmax(-1))


def by_hand(env):
    now, steps = env.reset(), []
    for _ in range(STEPS):
        step, now = env.step_and_maybe_reset(env.rand_action(now))
        steps.append(step.clone())
    return torch.stack(steps, -1)


def new_buffer(text):
    return TensorDictReplayBuffer(storage=(LazyStackStorage if text else LazyTensorStorage)(100))


@with_text
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ENVS)
def test_everything_passes_through(name, text):
    with contextlib.closing(ENVS[name](text)) as env:
        lengths, frames = (2, 3) if env.batch_size else (3,), STEPS * env.numel()
        check_env_specs(env, break_when_any_done=False)
        assert_bare(env.rollout(STEPS, break_when_any_done=False), lengths, text)
        assert_bare(env.rollout(STEPS, legal, break_when_any_done=False), lengths, text)
        assert_bare(by_hand(env), lengths, text)
        halves = Collector(env, legal, frames_per_batch=frames // 2, total_frames=frames)
        assert_bare(torch.cat(list(halves), -1), lengths, text)
        buffer = new_buffer(text)
        list(Collector(env, frames_per_batch=frames, total_frames=frames, replay_buffer=buffer))
        assert_bare(buffer[:].reshape(*env.batch_size, STEPS), lengths, text)


@with_text
def test_everything_passes_through_workers(text):
    collector = MultiSyncCollector(makers(quest, text), frames_per_batch=2 * STEPS, total_frames=2 * STEPS)
    assert_bare(next(iter(collector)), (2, 3), text)
    collector.shutdown()
    buffer, batch = new_buffer(text), functools.partial(SerialEnv, 2, makers(quest, text))
    collector = MultiAsyncCollector(
        [batch], frames_per_batch=2 * STEPS, total_frames=2 * STEPS, replay_buffer=buffer
    )
    list(collector)
    collector.shutdown()
    assert_bare(buffer[:].reshape(2, STEPS), (2, 3), text)


def vector(mode, text, kind=SyncVectorEnv):
    return kind([lambda make=make: Copies(make()) for make in makers(Quest, text)], autoreset_mode=mode)


def assert_bare_but_for_rewards(env, text):
    steps = env.rollout(STEPS, break_when_any_done=False)
    second = torch.tensor([-2.0, -3.0])[:, None, None].expand(2, STEPS, 1)
    assert_bare(steps.set(("next", "reward"), torch.cat([steps["next", "reward"], second], -1)), (2, 3), text)
    return steps


@with_text
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_gives_final_and_first_infos_in_every_mode(mode, text):
    assert_bare_but_for_rewards(GymWrapper(vector(mode, text), True, info_keys=keys(text)), text)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_so_does_one_of_processes():
    inner = vector(AutoresetMode.SAME_STEP, False, functools.partial(AsyncVectorEnv, context="fork"))
    with contextlib.closing(GymWrapper(inner, True, info_keys=keys(False))) as env:
        assert_bare_but_for_rewards(env, False)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda env: env, DictInfoToList])
def test_what_a_vector_wrapper_adds_stays_with_the_last_step(mode, wrap):
    inner = wrap(RecordEpisodeStatistics(vector(mode, False)))
    env = GymWrapper(inner, True, info_keys=[*keys(False), ("episode", "l"), "_episode"])
    steps = assert_bare_but_for_rewards(env, False)
    done = steps["next", "done"][..., 0]
    assert torch.equal(steps["next", "_episode"], done)
    assert torch.equal(steps["next", "episode", "l"], done * torch.tensor([[2.0], [3.0]]).double())
    assert not steps["episode", "l"].any()


def test_a_reset_of_some_leaves_the_others_infos():
    for env in (ENVS["serial"](False), GymWrapper(vector("SameStep", False), True, info_keys=keys(False))):
        now = env.step_mdp(env.rand_step(env.reset()))
        now = env.reset(now.set("_reset", torch.tensor([[False], [True]])))
        assert (now["level"].tolist(), now["speed"].tolist()) == ([0, 3], [1 / 7, 0])


class Costly(Walk):
    """Its steps have a cost, and its resets do not."""

    def __init__(self, length=2):
        super().__init__(length)
        self.observation_spec["cost"] = Unbounded(())

    def _step(self, tensordict):
        return super()._step(tensordict).set("cost", float(self.steps))


@pytest.mark.parametrize("wrap", [lambda env: env, transformed])
@pytest.mark.parametrize("use_buffers", ["alone", None, False])
def test_what_a_reset_lacks_is_not_taken_from_the_last_episode(wrap, use_buffers):
    batch = functools.partial(SerialEnv, 2, [Costly, lambda: Costly(3)], use_buffers=use_buffers)
    steps = wrap(Costly() if use_buffers == "alone" else batch()).rollout(5, break_when_any_done=False)
    steps = steps[0] if steps.ndim > 1 else steps
    assert [float(step["cost"]) for step in steps.unbind(0)[1:]] == [1, 0, 1, 0]


def test_the_fast_path_is_kept():
    env = transformed(quest())
    assert env._has_arrays()
    assert_same(seeded_rollout(env, STEPS), seeded_rollout(general(env), STEPS))


def test_a_real_simulators_info_matches_torchrl():
    theirs = pytest.importorskip("torchrl.envs")
    found = []
    for make, reader in (
        (GymEnv, default_info_dict_reader),
        (theirs.GymEnv, theirs.default_info_dict_reader),
    ):
        env = make("HalfCheetah-v5")
        env.set_seed(0)
        env.set_info_dict_reader(reader(["x_position", "x_velocity"]))
        found.append(env.rollout(3, lambda td: td.set("action", torch.ones(6)))["next"])
    assert_same(*found)


def test_all_keys_are_found_and_a_transformed_environment_follows():
    env = transformed(GymWrapper(Quest(), True))
    env.rollout(2)
    assert env.auto_register_info_dict() is env
    assert set(env.info_dict_reader[0].keys) == {"level", "speed", ("goal", "at"), "action_mask"}
    check_env_specs(pickle.loads(pickle.dumps(env)))
    assert env.rollout(2)["speed"].tolist() == [0, 1 / 7]
    with pytest.raises(RuntimeError, match="already"):
        env.auto_register_info_dict()


SPECS = {
    "won": Categorical(2, (1,), dtype=torch.bool),
    "goal": Composite(at=Unbounded(2, dtype=torch.float64)),
}


@pytest.mark.parametrize(
    "arguments",
    [
        (None, SPECS),
        (tuple(SPECS), list(SPECS.values())),
        (list(SPECS), Composite(SPECS)),
        (None, Composite(SPECS).expand(2)),
        (None, dict(Composite(SPECS).expand(2).items(True, True))),
    ],
)
def test_specs_are_given_in_any_form_for_one_environment_or_for_all(arguments):
    env = GymWrapper(vector("NextStep", False), True).set_info_dict_reader(
        default_info_dict_reader(*arguments)
    )
    assert env.observation_spec_unbatched.select(*SPECS) == Composite(SPECS)
    assert env.rollout(2)["next", "won"].tolist() == [[[False], [True]], [[False], [False]]]


class Halved(BaseInfoDictReader):
    info_spec = {"half": Unbounded(())}  # noqa: RUF012

    def __call__(self, info_dict, tensordict):
        return tensordict.set("half", info_dict["speed"] / 2) if "speed" in info_dict else tensordict


class Extended(default_info_dict_reader):
    def __call__(self, info_dict, tensordict):
        return super().__call__({"half": info_dict["speed"] / 2} if "speed" in info_dict else {}, tensordict)


@pytest.mark.parametrize("reader", [Halved, lambda: Halved().__call__, lambda: Extended(["half"])])
@pytest.mark.parametrize("make", [Quest, lambda: vector("SameStep", False)])
def test_a_reader_of_ones_own_is_called(make, reader):
    env = GymWrapper(make(), True).set_info_dict_reader(reader())
    check_env_specs(env)
    steps = env.rollout(STEPS, break_when_any_done=False)
    for each in (steps, steps["next"]):
        torch.testing.assert_close(each["half"].float(), each["x"][..., 0] / 14)


def test_a_reader_alone_fills_a_tensordict():
    reader = default_info_dict_reader()
    assert reader({"a": 1, "_b": 2, "c": "x"}, TensorDict()).to_dict() == {"a": 1, "c": "x"}
    assert reader({}, TensorDict()).to_dict() == {"a": 0, "c": ""}


@pytest.mark.parametrize(
    ("info_keys", "message"),
    [
        ({"speed": Unbounded((), dtype=torch.int64)}, r"'speed' does not fit.*0\.14.*info_keys="),
        ({("goal", "at"): Unbounded(3)}, r"shape \[2\], but its spec says \[3\]"),
        (["episode"], r"is a dict.*\('episode', 'r'\)"),
        (["x"], "names of other entries"),
    ],
)
def test_an_info_that_does_not_fit_is_refused(info_keys, message):
    inner = gymnasium.wrappers.RecordEpisodeStatistics(Copies(Quest()))
    with pytest.raises(ValueError, match=message):
        GymWrapper(inner, True, info_keys=info_keys).rollout(STEPS)


def test_a_misspelt_key_is_pointed_out():
    with pytest.warns(UserWarning, match=r"\['Speed'\].*'speed'"):
        GymWrapper(Quest(), True, info_keys="Speed").rollout(STEPS)


def test_a_batch_takes_no_reader_later():
    with pytest.raises(AttributeError, match="each environment is made"):
        SerialEnv(2, quest).set_info_dict_reader()
