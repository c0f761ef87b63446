import gc
import os
import signal
import threading

import pytest
import torch
from tensordict import TensorDict

from rlrs.collectors import Collector
from rlrs.envs import (
    Compose,
    GymEnv,
    ObservationNorm,
    ParallelEnv,
    RenameTransform,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from tests.envs.toys import Chat, Walk, assert_same, cartpole, counter, general, is_gone, seeded_rollout


def counted():
    return TransformedEnv(cartpole(), Compose(StepCounter(12), RewardSum()))


def pids(env):
    return [worker.process.pid for worker in env._workers]


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
@pytest.mark.parametrize("use_buffers", [None, False])
@pytest.mark.parametrize("make", [counted, lambda: general(counted()), Walk])
def test_each_row_is_what_its_environment_gives_alone(kind, make, use_buffers):
    env = kind(2, make, use_buffers=use_buffers)
    check_env_specs(env)
    data, seed = seeded_rollout(env, 30), 3
    for row in data:
        alone = make()
        seed = alone.set_seed(seed)
        assert_same(row, alone.rollout(30, actions=row["action"], break_when_any_done=False))
    env.close()
    assert env.is_closed


def test_serial_env_equals_torchrl():
    theirs = pytest.importorskip("torchrl.envs")
    data = seeded_rollout(SerialEnv(3, cartpole), 40)
    other = theirs.SerialEnv(3, lambda: theirs.GymEnv("CartPole-v1"))
    assert_same(data, seeded_rollout(other, 40, actions=data["action"].unbind(1)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_other_start_methods_take_lambdas(method):
    env = ParallelEnv(
        1, lambda length: counter(length), create_env_kwargs={"length": 3}, mp_start_method=method
    )
    assert env.rollout(9).shape == (1, 3)
    env.close()


def test_a_batch_of_batches_resets_each_environment_alone():
    def inner(*lengths):
        return lambda: SerialEnv(2, [lambda length=length: counter(length) for length in lengths])

    env = ParallelEnv(2, [inner(1, 2), inner(3, 4)])
    assert env.rollout(5, break_when_any_done=False)["observation"][..., -1, 0].tolist() == [[5, 3], [2, 2]]
    assert env.rollout(9, break_when_all_done=True)["next", "observation"][..., -1, 1].tolist() == [
        [1, 2],
        [3, 4],
    ]
    env.close()


def test_a_partial_reset_leaves_the_others():
    env = SerialEnv(2, counter)
    now = env.step_mdp(env.rand_step(env.reset()))
    now = env.reset(now.set("_reset", torch.tensor([[False], [True]])))
    assert now["observation"].tolist() == [[1, 1], [2, 0]]
    assert "_reset" not in now


def test_attributes_methods_and_state_reach_the_workers():
    env = ParallelEnv(2, lambda: TransformedEnv(counter(7), ObservationNorm(in_keys=["observation"])))
    assert env.length == [7, 7]
    assert not hasattr(env, "nothing")
    env.load_state_dict(TransformedEnv(counter(), ObservationNorm(0.0, 3.0, ["observation"])).state_dict())
    assert env.reset()["observation"].tolist() == [[3, 0], [3, 0]]
    assert env.lives() == [3, 3]
    state = env.state_dict()
    state["worker1"]["transform.scale"].fill_(5)
    env.load_state_dict(state)
    assert env.reset()["observation"].tolist() == [[6, 0], [10, 0]]
    env.close()


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_strings_and_ragged_tensors_pass_whole(kind):
    env = kind(2, [lambda: Chat(1), lambda: Chat(2)])
    data = env.rollout(3, break_when_any_done=False)
    assert data["next", "text"] == [["<x"] * 3, ["<x", "<xx", "<x"]]
    assert [len(step["tokens"]) for step in data[1]] == [1, 2, 1]
    assert env.rollout(9, break_when_all_done=True)["next", "text"] == [["<x"] * 2, ["<x", "<xx"]]
    env.close()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise", r"(?s)worker 1 raised.*in fail.*ZeroDivisionError: the simulator broke"),
        ("kill", "1 was killed by SIGKILL"),
    ],
)
def test_a_failure_is_raised_even_behind_a_stuck_worker_and_no_process_is_left(failure, message):
    options = [{"fails_at": 2, "failure": "hang"}, {"fails_at": 2, "failure": failure}]
    env = ParallelEnv(2, counter, create_env_kwargs=options)
    with pytest.raises(RuntimeError, match=message) as caught:
        env.rollout(3)
    assert failure == "kill" or isinstance(caught.value.__cause__, ZeroDivisionError)
    assert all(map(is_gone, pids(env)))
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_a_worker_killed_between_steps_is_noticed():
    env = ParallelEnv(2, counter)
    os.kill(pids(env)[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        env.rollout(3)
    assert all(map(is_gone, pids(env)))


def test_a_maker_that_raises_is_reported():
    with pytest.raises(RuntimeError, match="NoSuchEnv"):
        ParallelEnv(2, lambda: GymEnv("NoSuchEnv-v0"))


def test_an_attribute_that_cannot_be_sent_leaves_the_workers_running():
    def make():
        env = counter()
        env.lock = threading.Lock()
        return env

    env = ParallelEnv(1, make)
    with pytest.raises(AttributeError, match="cannot be pickled"):
        _ = env.lock
    assert env.rollout(2).shape == (1, 2)
    env.close()


def test_a_forgotten_batch_ends_its_workers():
    env = ParallelEnv(1, counter)
    workers = pids(env)
    del env
    gc.collect()
    assert all(map(is_gone, workers))


def test_unseeded_workers_draw_different_numbers():
    def make():
        import numpy as np

        env = counter()
        env.draws = (np.random.rand(), torch.rand(()).item())
        return env

    env = ParallelEnv(2, make)
    assert len({number for draws in env.draws for number in draws}) == 4
    env.close()


def test_arguments_are_checked():
    assert type(ParallelEnv(1, counter, serial_for_single=True)) is SerialEnv
    with pytest.raises(ValueError, match="same specs"):
        SerialEnv(2, [counter, cartpole])
    with pytest.raises(ValueError, match="2 items"):
        SerialEnv(3, [counter, counter])
    with pytest.raises(ValueError, match="twice"):
        SerialEnv(2, counter())
    with pytest.raises(NotImplementedError, match="memmap"):
        SerialEnv(2, counter, memmap=True)


def test_some_of_a_batch_step_alone():
    env = SerialEnv(3, counter)
    env.reset()
    last = env[torch.tensor([False, True, True])]
    last.rand_step()
    now = TensorDict(observation=torch.ones(2, 2), _reset=torch.tensor([[False], [True]]), batch_size=[2])
    env[::2].reset(now)
    assert env[0].batch_size == (1,)
    last.close()
    assert env.rand_step()["next", "observation"].tolist() == [[1, 1], [1, 2], [2, 1]]
    for index in (3, [0, 0], slice(0)):
        with pytest.raises(IndexError):
            env[index]


@pytest.mark.parametrize("use_buffers", [None, False])
def test_a_closed_batch_starts_again_at_a_reset(use_buffers):
    env = TransformedEnv(SerialEnv(2, counter, use_buffers=use_buffers), StepCounter())
    first = env.rollout(3, actions=torch.ones(3, 2, dtype=torch.int64))
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.base_env.rand_step()
    with pytest.warns(UserWarning, match="new environments"):
        assert_same(env.rollout(3, actions=torch.ones(3, 2, dtype=torch.int64)), first)


def test_environments_may_have_observations_of_their_own():
    def task(name, length):
        return TransformedEnv(counter(length), RenameTransform("observation", [name], create_copy=True))

    tasks = [("left", 2), (("far", "right"), 3)]
    env = SerialEnv(2, [lambda each=each: task(*each) for each in tasks])
    assert env.observation_keys == ["observation"]
    steps = env.rollout(7, break_when_any_done=False)
    batch = next(iter(Collector(SerialEnv(2, env._makers), frames_per_batch=14))).exclude("collector")
    for row, each in zip([*steps, *batch], tasks * 2, strict=True):
        alone = task(*each).rollout(7, actions=row["action"], break_when_any_done=False)
        assert_same(row.to_tensordict(), alone)
