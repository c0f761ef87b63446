import collections
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from tensordict import TensorDict

from rlrs.data import (
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    RateLimiter,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
    TensorStorage,
)
from tests.data.replay.rows import FORK, Child, buffer, episode


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def windows(rb, length, count=2000):
    """How often each window of observations is drawn. All must be consecutive steps of one episode."""
    drawn = rb.sample(count * length)["obs"].reshape(count, length).long()
    assert (drawn.diff() == 1).all()
    return collections.Counter(drawn[:, 0].tolist())


def test_two_writers_alternate_unfinished_episodes_with_the_same_id():
    rb, turns = buffer(100, sampler=SliceSampler(slice_len=4)), [FORK.Semaphore(1), FORK.Semaphore(0)]

    def write(name):
        for start in range(0, 12, 3):
            turns[name].acquire()
            rb.extend(episode(name, start, start + 3).set("episode", torch.zeros(3).long()))
            turns[1 - name].release()

    for child in [Child(write, name) for name in range(2)]:
        child.result()
    assert set(windows(rb, 4)) == {name * 1000 + t for name in range(2) for t in range(9)}


@pytest.mark.parametrize("how", ["stream", "ndim", "traj_key", "add"])
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_steps_of_several_environments_interleave(how, storage):
    sampler = SliceSampler(slice_len=3, traj_key="name" if how == "traj_key" else None)
    rb = TensorDictReplayBuffer(
        storage=storage(100, ndim=2 if how in ("ndim", "add") else 1), sampler=sampler
    )
    for t in range(6):
        step = torch.stack([episode(name, t, t + 1) for name in range(4)])
        if how == "add":
            rb.add(step[:, 0])
        else:
            rb.extend(
                step if how == "ndim" else step[:, 0], stream=torch.arange(4) if how == "stream" else None
            )
    assert set(windows(rb, 3)) == {name * 1000 + t for name in range(4) for t in range(4)}


def test_a_slice_never_crosses_the_cursor():
    rb = buffer(10, sampler=SliceSampler(slice_len=3))
    rb.extend(episode(0, 0, 14))
    assert set(windows(rb, 3)) == set(range(4, 12))


def test_every_window_is_as_likely():
    rb = buffer(200, sampler=SliceSampler(slice_len=4))
    rb.extend(torch.cat([episode(0, 0, 100, 100), episode(1, 0, 4, 4)]))
    counts = windows(rb, 4, 50_000)
    assert (len(counts), 1000 in counts) == (98, True)
    assert chisquare(list(counts.values())).pvalue > 1e-4


def test_rare_windows_are_found_and_drawn_by_priority():
    rb = buffer(3000, sampler=PrioritizedSliceSampler(3000, 1.0, 1.0, slice_len=5))
    for name in range(600):
        rb.extend(
            episode(name, 0, 4 + (name in (7, 9)), 4 + (name in (7, 9))), priority=3.0 if name == 9 else 1.0
        )
    counts = windows(rb, 5, 4000)
    assert chisquare([counts.pop(7000), counts.pop(9000)], [1000, 3000]).pvalue > 1e-4
    batch = rb.sample(50)
    torch.testing.assert_close(batch["priority_weight"], torch.where(batch["name"] == 9, 1 / 3, 1.0))


@pytest.mark.parametrize("sampler", [SliceSampler, SliceSamplerWithoutReplacement])
def test_too_short_episodes_give_both_lengths(sampler):
    rb = buffer(100, sampler=sampler(slice_len=8))
    rb.extend(torch.cat([episode(0, 0, 5, 5), episode(1, 0, 3, 3)]))
    assert not rb.can_sample(8)
    with pytest.raises(NothingToSampleError, match=r"8 steps.*has 5"):
        rb.sample(8)


def test_an_epoch_has_one_slice_of_each_episode():
    rb = buffer(100, sampler=SliceSamplerWithoutReplacement(num_slices=2), batch_size=6)
    rb.extend(torch.cat([episode(name, 0, length, length) for name, length in enumerate([5, 2, 3, 9, 4, 6])]))
    starts = collections.Counter()
    for _ in range(700):
        slices = torch.cat(list(rb))["obs"].reshape(-1, 3).long()
        assert (slices.diff() == 1).all()
        assert sorted((slices[:, 0] // 1000).tolist()) == [0, 2, 3, 4, 5]
        starts.update(slices[:, 0].tolist())
    assert chisquare([starts[3000 + t] for t in range(7)]).pvalue > 1e-4


@pytest.mark.filterwarnings("ignore:SliceSampler returned")
@pytest.mark.parametrize(
    "options",
    [
        {"slice_len": 4},
        {"num_slices": 2, "output_layout": "batch_time"},
        {"slice_len": 4, "truncated_key": None, "init_key": None},
        {"slice_len": 5, "strict_length": False},
        {"slice_len": 5, "strict_length": False, "pad_output": True},
        {"slice_len": 5, "strict_length": False, "output_layout": "batch_time"},
    ],
)
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage, LazyStackStorage])
def test_slices_have_torchrls_keys_and_flags(options, storage):
    torchrl = pytest.importorskip("torchrl.data")
    rows = episode(0, 0, 4).update(
        {"episode": torch.zeros(4).long(), "is_init": torch.zeros(4, 1, dtype=torch.bool)}
    )
    theirs = torchrl.TensorDictReplayBuffer(
        storage=torchrl.LazyTensorStorage(9), sampler=torchrl.SliceSampler(**options)
    )
    batches = []
    for rb in (TensorDictReplayBuffer(storage=storage(9), sampler=SliceSampler(**options)), theirs):
        rb.extend(rows)
        batches.append(rb.sample(2 * options.get("slice_len", 4)).exclude("index").contiguous())
    assert batches[0].batch_size == batches[1].batch_size
    torch.testing.assert_close(batches[0].to_dict(), batches[1].to_dict())
    assert storage is LazyStackStorage or batches[0].names == batches[1].names


def test_a_plain_buffer_has_the_flags_in_its_info():
    rb = ReplayBuffer(storage=TensorStorage(episode(0, 0, 3)), sampler=SliceSampler(slice_len=3))
    batch, info = rb.sample(6, return_info=True)
    assert not batch["next", "done"].any()
    assert info["next", "truncated"].flatten().tolist() == [False, False, True] * 2


def test_slices_of_ragged_rows_can_be_padded():
    rb = TensorDictReplayBuffer(
        storage=ListStorage(9), sampler=SliceSampler(slice_len=3, output_layout="batch_time")
    )
    rb.extend([TensorDict({"points": torch.ones(n)}) for n in (1, 2, 3)])
    assert rb.sample(6, layout="padded")["points"].sum(-1).tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    "sampler", [RandomSampler, lambda: PrioritizedSampler(10, 1.0, 1.0), SamplerWithoutReplacement]
)
@pytest.mark.parametrize(
    ("truncated", "targets"), [(False, [14.25, 14.25, 1.75, 1.5, 1]), (True, [14.25] * 3 + [26.5, 51])]
)
def test_n_step_targets(sampler, truncated, targets):
    rb = buffer(n_step=3, gamma=0.5, sampler=sampler)
    rb.extend(episode(0, 0, 5, 5, truncated))
    batch = rb.sample(200)
    found = batch["next", "reward"] + 0.5 ** batch["steps_to_next_obs"] * 100 * ~batch["next", "terminated"]
    assert dict(zip(batch["t"].tolist(), found.flatten().tolist(), strict=True)) == dict(enumerate(targets))


@pytest.mark.parametrize("how", ["end_episode", "is_init"])
def test_a_row_waits_for_its_window_or_its_episodes_end(how):
    rb, init = buffer(n_step=3, gamma=1.0), lambda rows: rows.set("is_init", rows["t"] == 0)
    rb.extend(init(episode(0, 0, 2)))
    with pytest.raises(NothingToSampleError, match="complete window"):
        rb.sample(1)
    rb.end_episode() if how == "end_episode" else rb.extend(init(episode(1, 0, 1)))
    batch = rb.sample(100)
    assert set(zip(batch["t"].tolist(), batch["next", "reward"].flatten().tolist(), strict=True)) == {
        (0, 2),
        (1, 1),
    }


def test_store_once_keeps_the_true_final_observation():
    rb = buffer(store_once=["obs"])
    rb.extend(torch.cat([episode(0, 0, 3, 3), episode(1, 0, 2)]))
    assert rb["next", "obs"].flatten().tolist() == [1, 2, 3, 1001, 1002]
    rb[0] = rb[0].set("t", torch.tensor(7))
    with pytest.raises(ValueError, match="store_once"):
        rb[1] = rb[2]
    assert rb["t"].tolist() == [7, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"storage": lambda: ListStorage(9), "n_step": 2, "gamma": 0.9}, "fixed fields"),
        ({"storage": lambda: ListStorage(9), "store_once": ["obs"]}, "fixed fields"),
        ({"n_step": 3}, "gamma"),
        ({"gamma": 0.9}, "n_step"),
        ({"frame_stack": {"obs": 0}}, "positive"),
        ({"sampler": SliceSampler(slice_len=4), "batch_size": 6}, "multiple"),
    ],
)
def test_what_cannot_combine_is_refused_when_built(options, words):
    with pytest.raises(ValueError, match=words):
        TensorDictReplayBuffer(**{"storage": LazyTensorStorage(9), **options})


def test_written_rows_cannot_be_stored_once():
    rb = buffer()
    rb.extend(episode(0, 0, 4))
    with pytest.raises(ValueError, match="without links"):
        TensorDictReplayBuffer(storage=rb.storage, store_once=["obs"])
    assert len(rb.sample(3)) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"store_once": ["pixels"]},
        {"frame_stack": {"pixels": 2}},
        {"sampler": lambda: SliceSampler(slice_len=2, traj_key="pixels")},
    ],
)
def test_a_key_that_the_rows_lack_is_refused(options):
    with pytest.raises(ValueError, match='"pixels"'):
        buffer(**options).extend(episode(0, 0, 3))


class Reference:
    """Keeps every step, and works out each transition with plain loops."""

    def __init__(self, capacity, n, gamma, frames):
        self.capacity, self.n, self.gamma, self.frames = capacity, n, gamma, frames
        self.steps, self.open = [], {}

    def add(self, stream, obs, following, reward, done):
        run = self.open.setdefault(stream, {"steps": [], "ended": False})
        step = {
            "number": len(self.steps),
            "run": run,
            "t": len(run["steps"]),
            "obs": obs,
            "next": following,
            "reward": reward,
        }
        run["steps"].append(step)
        self.steps.append(step)
        if done:
            self.end(stream)

    def end(self, stream):
        self.open.pop(stream, {})["ended"] = True

    def transition(self, step):
        """Its stack, next stack, return and window length; None if it may not be drawn."""
        run, t = step["run"], step["t"]
        window = run["steps"][t : t + self.n]
        history = lambda end: [run["steps"][max(0, i)] for i in range(end - self.frames + 1, end + 1)]  # noqa: E731
        if history(t)[0]["number"] < len(self.steps) - self.capacity or (
            len(window) < self.n and not run["ended"]
        ):
            return None
        following = [earlier["obs"] for earlier in history(window[-1]["t"])[1:]] + [window[-1]["next"]]
        total = sum(self.gamma**i * later["reward"] for i, later in enumerate(window))
        return [earlier["obs"] for earlier in history(t)], following, total, len(window)

    def slices(self, length):
        runs = (step["run"]["steps"][step["t"] : step["t"] + length] for step in self.steps[-self.capacity :])
        return {
            tuple(s["number"] for s in run)
            for run in runs
            if len(run) == length and all(map(self.transition, run))
        }

    def check(self, batch):
        for at, number in enumerate(batch["number"].tolist()):
            stack, following, total, steps = self.transition(self.steps[number])
            np.testing.assert_array_equal(batch["obs"][at], np.stack(stack))
            np.testing.assert_array_equal(batch["next"]["obs"][at], np.stack(following))
            assert (batch["next"]["reward"][at], batch["steps_to_next_obs"][at]) == (
                pytest.approx(total, abs=1e-6),
                steps,
            )


# For each step of a write: its stream, and whether it ends its episode or breaks the chain of observations.
WRITE = st.lists(st.tuples(st.integers(0, 2), st.sampled_from("....dj")), min_size=1, max_size=12)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(1, 40),
    st.tuples(*[st.integers(1, 3)] * 3),
    st.booleans(),
    st.lists(WRITE | st.integers(-1, 2), max_size=14),
)
def test_random_interleavings_agree_with_the_reference(capacity, sizes, once, events):
    (n, frames, length), last = sizes, {}
    options = {
        "n_step": n,
        "gamma": 0.5,
        "frame_stack": {"obs": frames},
        "store_once": ["obs"] * once,
        "output": "numpy",
    }

    def make():
        return ReplayBuffer(
            storage=LazyTensorStorage(capacity), sampler=SliceSampler(slice_len=length), **options
        )

    rb, reference = make(), Reference(capacity, n, 0.5, frames)
    for event in events:
        if event == -1:
            state, rb = rb.state_dict(), make()
            rb.load_state_dict(state)
            reference.open.clear()
        elif isinstance(event, int):
            rb.end_episode(event)
            reference.end(event)
        else:
            rows = []
            for stream, mark in event:
                number = len(reference.steps)
                obs = last[stream] if stream in last and mark != "j" else -number
                last[stream] = number + 1
                reference.add(stream, obs, number + 1, float(number % 5), mark == "d")
                rows.append(
                    {
                        "number": number,
                        "obs": obs,
                        "next": {"obs": number + 1, "reward": float(number % 5), "done": mark == "d"},
                    }
                )
            rb.extend(rows, stream=[stream for stream, _ in event])
    expected = reference.slices(length)
    assert rb.can_sample(length) == bool(expected)
    if expected:
        batch = rb.sample(length * 800)
        assert set(map(tuple, batch["number"].reshape(-1, length).tolist())) == expected
        reference.check(rb.sample(length * 20))


def test_pong_transitions_equal_the_reference_and_a_million_fit():
    ale, gymnasium = pytest.importorskip("ale_py"), pytest.importorskip("gymnasium")
    gymnasium.register_envs(ale)
    env = gymnasium.make("ALE/Pong-v5", obs_type="grayscale", max_episode_steps=850)
    shrink = lambda frame: frame[np.linspace(34, 193, 84).astype(int)][:, np.linspace(0, 159, 84).astype(int)]  # noqa: E731
    capacity = 2000
    options = {
        "n_step": 3,
        "gamma": 0.99,
        "store_once": ["obs"],
        "frame_stack": {"obs": 4},
        "output": "numpy",
    }
    rb = ReplayBuffer(
        storage=LazyTensorStorage(capacity), sampler=PrioritizedSampler(capacity, 0.6, 0.4), **options
    )
    reference, obs = Reference(capacity, 3, 0.99, 4), shrink(env.reset(seed=0)[0])
    env.action_space.seed(0)
    for number in range(2600):
        frame, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        after = {
            "obs": shrink(frame),
            "reward": reward,
            "done": terminated or truncated,
            "terminated": terminated,
        }
        rb.add({"number": number, "obs": obs, "action": action, "next": after})
        reference.add(0, obs, after["obs"], reward, after["done"])
        obs = shrink(env.reset()[0]) if after["done"] else after["obs"]
    reference.check(rb.sample(3000))
    assert json.loads(rb.storage._table.summary())["file_bytes"] / capacity * 1e6 <= 7.5e9


def short_episodes():
    sampler = PrioritizedSliceSampler(9, 1.0, 1.0, slice_len=4, strict_length=False, pad_output=True)
    rb = buffer(9, sampler=sampler, batch_size=32)
    rb.extend(torch.cat([episode(0, 0, 2, 2), episode(1, 0, 3, 3)]))
    return rb


def test_padding_sets_no_priority():
    rb = short_episodes()
    batch = rb.sample()
    rb.update_tensordict_priority(batch.set("td_error", 5.0 * batch["collector", "mask"]))
    assert rb.sampler.priorities.tolist() == [5] * 5


def test_out_receives_the_new_slices_flags():
    rb = short_episodes()
    out = rb.sample()
    torch.manual_seed(1)
    assert rb.sample(out=out) is out
    torch.manual_seed(1)
    assert (out == rb.sample()).all()


def test_a_rate_limiter_lets_writers_complete_a_window():
    rb = buffer(n_step=3, gamma=1.0, rate_limiter=RateLimiter(1))
    for t in range(3):
        rb.extend(episode(0, t, t + 1), timeout=0)
    assert rb.sample(1, timeout=0)["t"] == 0


@pytest.mark.parametrize("end_keys", ["done", ("next", "done")])
def test_one_key_given_as_end_keys_is_refused(end_keys):
    with pytest.raises(TypeError, match="give end_key"):
        SliceSampler(slice_len=2, end_keys=end_keys)


def test_a_checkpoint_linked_by_other_keys_than_the_samplers_is_refused():
    source = buffer(sampler=SliceSampler(slice_len=2))
    source.extend(torch.cat([episode(0, 0, 3), episode(1, 0, 3)]))
    target = buffer(sampler=SliceSampler(slice_len=2, traj_key="name"))
    with pytest.raises(ValueError, match="The checkpoint already links its rows with id_keys"):
        target.load_state_dict(source.state_dict())
    assert len(target) == 0
    agreeing = buffer(sampler=SliceSampler(slice_len=2, end_key=("next", "done")))
    agreeing.load_state_dict(source.state_dict())
    assert len(agreeing) == 6


@pytest.mark.parametrize(("own", "kept"), [("agent", "agent"), ("time", None)])
def test_the_time_dimension_is_named_beside_the_rows_own(own, kept):
    rb = buffer(sampler=SliceSampler(slice_len=2, output_layout="batch_time"))
    rb.extend(TensorDict({"x": torch.zeros(5, 3)}, [5, 3], names=[None, own]))
    assert rb.sample(4).names == [None, "time", kept]
