"""Steps on arrays, captured policies, random actions and batches give the steps of a plain loop."""

import random

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from tensordict import NonTensorData, TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from tensordict.utils import is_non_tensor

from rlrs.collectors import Collector, MultiSyncCollector
from rlrs.envs import (
    CatFrames,
    Compose,
    GymEnv,
    GymWrapper,
    InitTracker,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from tests.envs.toys import Counter, assert_same, counter, general


def described(td):
    """Everything about ``td`` as plain values: each group's batch size and names, each leaf's dtype."""
    if isinstance(td, torch.Tensor):
        return td.dtype, td.shape, td.tolist()
    if is_non_tensor(td):
        return td.batch_size, td.tolist()
    return td.batch_size, list(td.names), {key: described(td.get(key)) for key in td.keys()}  # noqa: SIM118


def plain_loop(env, policy, steps):
    rows, now = [], env.reset()
    for _ in range(steps):
        rows.append(env.step(policy(env.maybe_reset(now).clone())).clone())
        now = env.step_mdp(rows[-1])
    return torch.stack(rows, env.ndim).refine_names(..., "time")


def act(td):
    td["action"] = td["observation"].sum(-1).long() % 3


def three(td):
    return td["observation"][..., 1:2, None] + torch.arange(3.0)[:, None]


def group(td):
    td["agents"] = TensorDict(value=three(td), batch_size=[*td.shape, 3])


def named_group(td):
    inner = TensorDict(value=three(td), batch_size=[*td.shape, 3, 1])
    td["team"] = TensorDict(inner=inner, batch_size=[*td.shape, 3], names=[*td.names, "agent"])


def flat_group(td):
    td["extra", "double"] = td["observation"] * 2


def recurrent_group(td):
    if "memory" in td:
        assert td["memory"].shape == (*td.shape, 3)
    hidden = td.get(("memory", "hidden"), 0) + three(td)
    td["next", "memory"] = TensorDict(hidden=hidden, batch_size=[*td.shape, 3])


def text(td):
    td.set("note", NonTensorData(f"at {td['observation'].sum()}", batch_size=td.shape))


def rewrites_sometimes(td):
    if td["observation"].sum() % 2:
        td["observation"] = td["observation"] + 100


def rewrites_the_count(td):
    if "step_count" in td:
        td["step_count"] = td["step_count"] + 1


def changes_its_inputs(td):
    td["observation"].mul_(2)
    td.setdefault("calls", torch.zeros(td.shape)).add_(1)


def copies_everything(td):
    td.update(td.clone())


TRACEABLE = [
    group,
    named_group,
    flat_group,
    recurrent_group,
    rewrites_the_count,
    changes_its_inputs,
    copies_everything,
]
TRANSFORMS = [
    lambda: StepCounter(4),
    RewardSum,
    InitTracker,
    lambda: RewardScaling(1, 2),
    lambda: CatFrames(2, dim=-1, in_keys=["observation"], out_keys=["frames"]),
]


def policy_of(*parts):
    def policy(td):
        for part in (act, *parts):
            part(td)
        return td

    return policy


def random_env(rng):
    """A function that makes the same environment each time, on the fast path or not."""
    lengths, kind = [rng.randint(1, 6) for _ in range(3)], rng.choice(["single", "serial", "vector"])
    transforms = [each for each in TRANSFORMS if rng.random() < 0.4]

    def make(fast=True):
        makers = [lambda n=n: counter(n, truncates=n % 2) for n in lengths]
        if kind == "single":
            env = makers[0]()
        elif kind == "serial" or not fast:
            env = SerialEnv(3, makers, use_buffers=fast)
        else:
            env = GymWrapper(SyncVectorEnv([lambda n=n: Counter(n, bool(n % 2)) for n in lengths]), True)
        env = TransformedEnv(env, Compose(*[each() for each in transforms]))
        assert env._has_arrays() or not fast
        return env if fast else general(env)

    return make


def with_initial_memory(policy):
    def call(td):
        td = policy(td)
        if ("next", "memory") in td and "memory" not in td:
            td["memory"] = torch.zeros_like(td["next", "memory"])
        return td

    return call


@pytest.mark.filterwarnings("error:The policy")
@pytest.mark.parametrize("seed", range(30))
def test_every_path_gives_the_steps_of_a_plain_loop(seed):
    rng = random.Random(seed)
    make, capture = random_env(rng), seed % 2 == 1
    parts = TRACEABLE if capture else [*TRACEABLE, text, rewrites_sometimes]
    policy = policy_of(*[part for part in parts if rng.random() < 0.4])
    expected = plain_loop(make(fast=False), with_initial_memory(policy), 8)
    for env in (make(), make(fast=False)):
        steps = env.rollout(8, policy, break_when_any_done=False, capture_policy=capture)
        assert described(steps) == described(expected)
    env = make()
    batches = Collector(
        env, policy, frames_per_batch=4 * env.numel(), capture_policy=capture, track_traj_ids=False
    )
    for start in (0, 4):
        assert described(batches.next()) == described(expected[..., start : start + 4])


@pytest.mark.parametrize("seed", range(8))
def test_random_actions_give_the_steps_of_a_plain_loop(seed):
    make = random_env(random.Random(seed))
    steps = make().rollout(9, break_when_any_done=False)
    actions = iter(steps["action"].unbind(-1))
    expected = plain_loop(make(fast=False), lambda td: td.set("action", next(actions)), 9)
    assert described(steps) == described(expected)


@pytest.mark.parametrize("seed", range(12))
def test_every_way_to_stop_gives_the_steps_of_a_plain_loop(seed):
    rng = random.Random(seed)
    make, policy = random_env(rng), policy_of(rng.choice([group, flat_group]))
    whole = plain_loop(make(fast=False), policy, 7)
    ends = whole["next", "done"].reshape(-1, 7).int().argmax(-1).tolist()
    for callback in (None, lambda env, td: None):
        steps = make().rollout(7, policy, callback)
        assert described(steps) == described(whole[..., : min(ends) + 1])
        steps = make().rollout(7, policy, callback, break_when_any_done=False)
        assert described(steps) == described(whole)
    steps = make().rollout(7, policy, break_when_all_done=True)
    for row, expected, end in zip(steps.reshape(len(ends), -1), whole.reshape(-1, 7), ends, strict=True):
        assert_same(row, expected[torch.arange(max(ends) + 1).clamp(max=end)])


@pytest.mark.parametrize("policy", [None, policy_of(group)], ids=["random", "policy"])
def test_a_long_episode_outgrows_its_columns_and_loses_nothing(policy, monkeypatch):
    monkeypatch.setattr("rlrs.envs._columns._FIRST_ROOM", 4)
    make = lambda: TransformedEnv(SerialEnv(2, lambda: counter(19)), InitTracker())  # noqa: E731
    steps = make().rollout(100, policy)
    actions = iter(steps["action"].unbind(-1))
    expected = plain_loop(general(make()), policy or (lambda td: td.set("action", next(actions))), 19)
    assert described(steps) == described(expected)


@pytest.mark.parametrize("seed", range(6))
def test_a_collectors_random_batches_join_into_a_plain_loop(seed):
    rng = random.Random(seed)
    make, steps = random_env(rng), rng.randint(1, 4)
    env = make()
    collector = Collector(env, frames_per_batch=steps * env.numel(), track_traj_ids=False)
    joined = torch.cat([collector.next() for _ in range(4)], -1)
    actions = iter(joined["action"].unbind(-1))
    assert_same(joined, plain_loop(make(fast=False), lambda td: td.set("action", next(actions)), 4 * steps))


@pytest.mark.parametrize("capture", [False, True])
def test_a_policys_group_keeps_its_dimension(capture):
    steps = counter().rollout(4, policy_of(group), capture_policy=capture)
    assert steps["agents"].shape == (4, 3)


@pytest.mark.parametrize("wrap", [lambda env: env, general])
@pytest.mark.parametrize("capture", [False, True])
def test_a_policy_may_reuse_the_memory_of_its_outputs(wrap, capture):
    calls, action = torch.zeros(()), torch.zeros((), dtype=torch.int64)

    def policy(td):
        return td.set("calls", calls.add_(1)).set("action", action.copy_(calls % 3))

    steps = wrap(counter(6)).rollout(6, policy, capture_policy=capture)
    assert (steps["calls"].tolist(), steps["action"].tolist()) == ([1, 2, 3, 4, 5, 6], [1, 2, 0] * 2)


def test_outputs_of_different_shapes_make_a_lazy_stack():
    policy = policy_of(group, lambda td: td.set("plan", torch.ones(int(td["observation"][1]) + 1)))
    steps, expected = (env.rollout(4, policy) for env in (counter(), general(counter())))
    assert list(map(described, steps)) == list(map(described, expected))


def test_a_group_may_hold_the_action_or_come_with_the_start():
    simulator = Counter()
    simulator.action_space = spaces.Dict(agents=spaces.Dict(action=spaces.Box(0, 1, (3, 1))))
    simulator.step = lambda action: Counter.step(simulator, 0)
    start = TensorDict(goals=TensorDict(x=torch.ones(2), batch_size=[2], names=["goal"]))
    policy = lambda td: td.set("agents", TensorDict(action=torch.ones(3, 1), batch_size=3))  # noqa: E731
    steps = GymWrapper(simulator).rollout(4, policy, tensordict=start)
    assert (steps["agents"].shape, steps["goals"].shape) == ((4, 3), (4, 2))
    assert steps["goals"].names == ["time", "goal"]


def outline(td):
    if isinstance(td, torch.Tensor):
        return td.dtype, td.shape
    if is_non_tensor(td):
        return td.batch_size
    return td.batch_size, list(td.names), {key: outline(td.get(key)) for key in td.keys()}  # noqa: SIM118


@pytest.mark.filterwarnings("ignore:This module is instantiated")
@pytest.mark.parametrize("wrap", [lambda env: env, general])
@pytest.mark.parametrize("options", [{}, {"cudagraph_policy": not torch.cuda.is_available()}])
def test_random_frames_have_true_observations_and_the_policys_groups(wrap, options):
    policy = policy_of(group, named_group, recurrent_group, text, copies_everything)
    collector = Collector(wrap(counter(2)), policy, frames_per_batch=4, init_random_frames=4, **options)
    first, second = collector.next(), collector.next()
    assert first["observation"].tolist() == [[1, 0], [1, 1], [2, 0], [2, 1]]
    assert outline(first) == outline(second)
    assert (second["agents"].shape, second["team"].names) == ((4, 3), ["time", "agent"])
    assert first["note"] == [""] * 4


def test_groups_come_whole_from_workers():
    policy = policy_of(named_group, text)
    collector = MultiSyncCollector(
        [counter], policy, frames_per_batch=4, total_frames=8, track_traj_ids=False
    )
    expected = plain_loop(counter(), policy, 8)
    for start, batch in zip((0, 4), collector, strict=True):
        assert described(batch[0]) == described(expected[start : start + 4])
    collector.shutdown()


def test_a_network_that_is_captured_by_default_gives_the_same_steps():
    torch.manual_seed(0)
    policy = TensorDictSequential(
        TensorDictModule(torch.nn.Linear(3, 4), ["observation"], [("inner", "hidden")]),
        TensorDictModule(torch.nn.Linear(4, 1), [("inner", "hidden")], ["action"]),
    )
    envs = [GymEnv("Pendulum-v1", num_envs=2) for _ in range(2)]
    for env in envs:
        env.set_seed(0)
    with torch.no_grad():
        assert_same(envs[0].rollout(20, policy), plain_loop(envs[1], policy, 20), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_a_batch_that_cannot_fit_in_memory_is_refused_at_once(wrap):
    assert len(wrap(counter()).rollout(10**15)) == 4
    with pytest.raises(MemoryError, match="max_steps"):
        wrap(counter()).rollout(10**15, break_when_any_done=False)
    with pytest.raises(MemoryError, match="frames_per_batch"):
        Collector(wrap(counter()), frames_per_batch=10**15).next()


def test_the_number_of_environments_has_a_limit():
    for make in (lambda n: GymEnv("CartPole-v1", num_envs=n), lambda n: SerialEnv(n, counter)):
        for count in (-1, 10**15):
            with pytest.raises(ValueError, match=r"positive number|limit of 65536"):
                make(count)
