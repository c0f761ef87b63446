"""A subclass's own methods are called on every path, and a copy of one of our files is as the original."""

import importlib.util
import inspect

import gymnasium
import pytest
import torch

from rlrs.collectors import Collector
from rlrs.envs import (
    CatFrames,
    ClipTransform,
    Compose,
    GymEnv,
    GymWrapper,
    RewardScaling,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
)
from rlrs.modules import RandomPolicy
from tests.envs.toys import Counter, Walk, assert_same, counter, seeded_rollout

RUNS = {
    "rollout": lambda env: env.rollout(6, break_when_any_done=False),
    "collector": lambda env: Collector(env, frames_per_batch=6 * env.numel()).next(),
}
HOLDERS = {
    "alone": lambda make: make(),
    "transformed": lambda make: TransformedEnv(make(), StepCounter()),
    "batch": lambda make: SerialEnv(2, make),
    "unbuffered": lambda make: SerialEnv(2, make, use_buffers=False),
}
# A batch, or a TransformedEnv, runs the episodes itself.
STEPS = ["_step", "step", "_reset", "reset"]
EPISODES = ["step_mdp", "any_done", "maybe_reset", "step_and_maybe_reset", "rand_action"]


def spying(base, name):
    """A subclass that notes its calls of one method, and passes for ``base`` by its name and module."""
    calls = []

    def method(self, *args, **kwargs):
        calls.append(args)
        return getattr(base, name)(self, *args, **kwargs)

    method.__module__ = base.__module__
    return type(base.__name__, (base,), {name: method, "__module__": base.__module__}), calls


def same_as_without(run, make, base, spy):
    results = []
    for kind in (base, spy):
        torch.manual_seed(0)
        results.append(RUNS[run](make(kind)).exclude("action", ("next", "reward")))
    assert_same(*results)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("holder", "name"),
    [(holder, name) for holder in HOLDERS for name in STEPS] + [("alone", n) for n in EPISODES],
)
def test_a_simulators_method_is_called(run, holder, name):
    spy, calls = spying(GymWrapper, name)
    same_as_without(run, lambda kind: HOLDERS[holder](lambda: kind(Counter(2), True)), GymWrapper, spy)
    assert len(calls) >= 2


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("name", STEPS + EPISODES)
@pytest.mark.parametrize("base", [TransformedEnv, SerialEnv])
def test_a_method_of_a_batch_or_a_transformed_environment_is_called(run, base, name):
    spy, calls = spying(base, name)
    make = lambda kind: kind(2, lambda: counter(2)) if base is SerialEnv else kind(counter(2), StepCounter())  # noqa: E731
    same_as_without(run, make, base, spy)
    assert len(calls) >= 2


@pytest.mark.parametrize(
    ("base", "name"),
    [(ClipTransform, name) for name in ("_call", "_apply_transform", "_inv_apply_transform")]
    + [
        (base, name)
        for base in (ClipTransform, Compose)
        for name in ("_step", "_reset", "inv", "_inv_call", "_reset_env_preprocess")
    ],
)
def test_a_transforms_method_is_called_with_tensors(base, name):
    def make(kind):
        clip = (ClipTransform if base is Compose else kind)(["observation"], None, ["action"], high=0.5)
        env = GymEnv("Pendulum-v1", max_episode_steps=2)
        return TransformedEnv(env, kind(clip) if base is Compose else clip)

    spy, calls = spying(base, name)
    policy = lambda td: td.set("action", td["observation"][:1] * 4)  # noqa: E731
    assert_same(*(seeded_rollout(make(kind), 6, policy) for kind in (base, spy)))
    assert len(calls) >= 3
    assert all(each is None or hasattr(each, "clone") for args in calls for each in args)


def test_an_overridden_reset_gives_transforms_nothing_of_a_partial_resets_input():
    results = []
    for kind in (SerialEnv, spying(SerialEnv, "reset")[0]):
        norm = VecNorm(["reward"])
        env = TransformedEnv(
            kind(2, counter), Compose(CatFrames(2, -1, ["observation"]), norm, StepCounter())
        )
        now = env.rollout(2, actions=torch.tensor([[1, 2], [0, 1]]))["next"][:, -1]
        results.append(
            env.reset(now.set("_reset", torch.tensor([[True], [False]]))).update(
                {"mean": norm.loc["reward"].expand(2)}
            )
        )
    assert_same(*results)


def test_a_final_observation_outlasts_the_reset_of_an_environment_that_reuses_its_state():
    spy, _ = spying(Walk, "step_and_maybe_reset")
    steps = spy(2).rollout(4, actions=torch.ones(4, 1), break_when_any_done=False)
    assert steps["next", "position"].flatten().tolist() == [1, 2, 1, 2]


def test_a_subclass_that_replaces_no_step_keeps_the_fast_path():
    class Halved(RewardScaling):
        def __init__(self):
            super().__init__(0, 0.5)

    class Short(GymWrapper):
        def __init__(self):
            super().__init__(Counter(2), True)

    env = TransformedEnv(Short(), Halved())
    assert env._has_arrays()
    assert env.rollout(2, actions=[2, 1])["next", "reward"].flatten().tolist() == [1, 0.5]


def copy_of(cls, folder):
    file = folder / f"my_{cls.__name__}.py"
    file.write_text(inspect.getsource(inspect.getmodule(cls)))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, cls.__name__)


def test_copies_of_our_files_take_the_fast_path_to_the_same_steps(tmp_path):
    ours = GymEnv, SerialEnv, StepCounter, RewardScaling
    results = []
    for gym, serial, count, scale in (ours, [copy_of(cls, tmp_path) for cls in ours]):
        env = TransformedEnv(serial(2, lambda gym=gym: gym("CartPole-v1")), Compose(count(3), scale(1, 2)))
        assert env._has_arrays()
        results.append(seeded_rollout(env, 8))
    assert_same(*results)


def test_a_random_policys_own_call_is_made():
    spy, calls = spying(RandomPolicy, "__call__")
    env = counter(9)
    env.rollout(5, spy(env.action_spec))
    assert len(calls) == 5


def test_a_wrapper_may_change_the_rewards_shape_wherever_it_is_defined():
    class Summed(gymnasium.Wrapper):
        __module__ = "gymnasium.wrappers.common"

    simulator = Counter()
    simulator.reward_space = gymnasium.spaces.Box(0, 1, (2,))
    assert GymWrapper(Summed(simulator)).reward_spec.shape == (1,)


def test_append_transform_wraps_any_environment():
    env = Walk(9).append_transform(StepCounter(2))
    assert (type(env), len(env.rollout(5))) == (TransformedEnv, 2)


def test_random_actions_that_are_set_on_an_instance_are_taken_under_transforms():
    base = GymEnv("Pendulum-v1")
    base.rand_action = lambda tensordict: tensordict.set("action", torch.ones(1))
    assert TransformedEnv(base, StepCounter()).rollout(3)["action"].tolist() == [[1.0]] * 3


def test_a_method_that_is_set_after_a_run_is_called_once_the_cache_is_emptied():
    env, seen = GymEnv("Pendulum-v1"), []
    env.rollout(2)
    step = env.step
    env.step = lambda tensordict: seen.append(tensordict) or step(tensordict)
    env.empty_cache()
    env.rollout(3)
    assert len(seen) == 3


def test_the_inverse_of_a_transform_that_takes_arrays_is_called():
    class Still(Transform, arrays=True):
        def _inv_call(self, step):
            step["action"] = step["action"] * 0
            return step

    class StillOnTensors(Still):
        def _inv_call(self, step):
            return super()._inv_call(step)

    envs = [TransformedEnv(GymEnv("Pendulum-v1"), cls()) for cls in (Still, StillOnTensors)]
    assert [env._has_arrays() for env in envs] == [True, False]
    assert_same(*[seeded_rollout(env, 5)["next"] for env in envs])
