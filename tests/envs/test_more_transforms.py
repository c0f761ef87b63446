"""Transforms that mask and repeat actions, cast, flatten and render."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

from rlrs import envs
from rlrs.collectors import Collector
from rlrs.data import Bounded, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from rlrs.envs import (
    ActionMask,
    Compose,
    DTypeCastTransform,
    EnvBase,
    FlattenObservation,
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from rlrs.envs.libs._vector import InTurn
from rlrs.envs.transforms._by_key import _apply_to_composite, _apply_to_composite_inv
from rlrs.modules import EGreedyModule, QValueModule, RandomPolicy
from rlrs.record import PixelRenderTransform, VideoRecorder
from tests.envs.toys import Copied, Counter, Nothing, Walk, assert_same, counter, general, seeded_rollout


class Picky(gymnasium.Env):
    """Allows one option of each choice, under a name of its own, and nothing once it has ended."""

    def __init__(self, length=3, counts=(4,)):
        self.length, self.counts, self.steps = length, counts, length
        self.action_space = spaces.MultiDiscrete(counts) if counts[1:] else spaces.Discrete(counts[0])
        self.observation_space = spaces.Dict(legal=spaces.Box(0, 1, (sum(counts),)))

    def observe(self):
        legal = np.concatenate([np.arange(n) == self.steps % n for n in self.counts]) * (self.left > 0)
        return {"legal": legal.astype(np.float32)}

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return self.observe(), {}

    def step(self, action):
        assert np.ravel(action).tolist() == [self.steps % n for n in self.counts]
        self.steps, self.left = self.steps + 1, self.left - 1
        return self.observe(), 0.0, not self.left, False, {}


def picky(length=3, counts=(4,), indices=True):
    return GymWrapper(Picky(length, counts), categorical_action_encoding=indices)


def masked(env, *more):
    return TransformedEnv(env, Compose(ActionMask(mask_key="legal"), *more))


def used(env):
    env.rollout(2)
    return env


MASKED = {
    "single": lambda make: masked(make()),
    "general": lambda make: masked(make(), Nothing()),
    "around a batch": lambda make: masked(SerialEnv(2, [make, functools.partial(make, 2)])),
    "inside a batch": lambda make: SerialEnv(2, [lambda: used(masked(make())), lambda: masked(make(2))]),
    "inside another": lambda make: TransformedEnv(used(masked(make())), StepCounter(), auto_unwrap=False),
}


@pytest.mark.parametrize("place", MASKED)
@pytest.mark.parametrize("counts", [(4,), (2, 3)])
@pytest.mark.parametrize("indices", [True, False])
def test_random_actions_obey_an_action_mask(place, counts, indices):
    env = MASKED[place](functools.partial(picky, counts=counts, indices=indices))
    assert env.rollout(8, break_when_any_done=False)["next", "done"].any()
    if not place.startswith("inside"):
        env.rollout(8, lambda td: td.set("action", env.action_spec.rand()), break_when_any_done=False)
        env.rollout(8, break_when_all_done=True)


@pytest.mark.parametrize("capture", [None, True])
def test_a_captured_policy_follows_the_masked_spec(capture):
    env = masked(picky())
    policy = TensorDictSequential(
        TensorDictModule(torch.nn.Linear(4, 4), ["legal"], ["action_value"]),
        QValueModule(action_space="categorical"),
        EGreedyModule(env.action_spec, eps_init=1.0, eps_end=1.0),
    )
    batches = list(Collector(env, policy, frames_per_batch=20, total_frames=60, capture_policy=capture))
    assert all(torch.equal(batch["action"], batch["legal"].argmax(-1)) for batch in batches)


@pytest.mark.parametrize("place", ["single", "inside a batch"])
@pytest.mark.parametrize(("counts", "indices"), [((4,), True), ((4,), False), ((2, 3), True)])
def test_a_copy_of_a_masked_spec_reads_each_steps_mask(place, counts, indices):
    make = functools.partial(picky, counts=counts, indices=indices)
    other = pickle.loads(pickle.dumps(used(masked(make())).full_action_spec))
    env = MASKED[place](make)
    for spec in (other, env.full_action_spec.clone()):
        explore, random = EGreedyModule(spec["action"], 1.0, 1.0), RandomPolicy(spec)
        for policy in (lambda td, f=explore: f(td.update(env.full_action_spec.zero())), random.__call__):
            assert env.rollout(5, policy, break_when_any_done=False)["next", "done"].any()


@pytest.mark.parametrize("capture", [None, True])
def test_a_safe_policy_that_was_made_for_another_environment_follows_the_mask(capture):
    spec = used(masked(picky())).action_spec
    policy = TensorDictSequential(
        TensorDictModule(torch.nn.Linear(4, 4), ["legal"], ["action_value"]),
        QValueModule(spec=spec, safe=True),
        EGreedyModule(spec, eps_init=0.5, eps_end=0.5),
    )
    steps = Collector(masked(picky()), policy, frames_per_batch=30, capture_policy=capture).next()
    assert torch.equal(steps["action"], steps["legal"].argmax(-1))


@pytest.mark.parametrize("indices", [True, False])
def test_a_forbidden_action_warns(indices):
    env = masked(picky(counts=(2, 3), indices=indices))
    step = env.reset().set("action", env.action_spec.encode([1, 2]))
    with pytest.warns(UserWarning, match="'legal' forbids"), pytest.raises(AssertionError):
        env.step(step)


def test_an_ended_member_of_our_vector_takes_no_step():
    lengths = iter([2, 5])
    vector = InTurn(lambda: Picky(next(lengths)), 2)
    steps = masked(GymWrapper(vector, True)).rollout(9, break_when_all_done=True)
    assert [each.steps for each in vector.envs] == [2 + 2, 5 + 5]
    assert steps["action"].tolist() == [[2, 3, 3, 3, 3], [1, 2, 3, 0, 1]]


def test_earlier_steps_are_held_to_their_own_masks():
    env = masked(picky())
    check_env_specs(env)
    steps = env.rollout(7, break_when_any_done=False)
    assert torch.equal(env.rand_action(steps.clone())["action"], steps["action"])


def test_the_allowed_actions_are_listed():
    env = masked(picky(counts=(2, 3)))
    assert env.all_actions(TensorDict())["action"].tolist() == [[1, 0]]
    assert env.cardinality() == 6
    assert SerialEnv(2, picky).output_spec_unbatched == picky().output_spec_unbatched


def test_a_mask_that_cannot_apply_is_refused():
    with pytest.raises(ValueError, match="needs a Categorical"):
        TransformedEnv(Walk(), ActionMask(mask_key="position")).reset()
    with pytest.raises(ValueError, match=r"shape \[2\].*need \[3\]"):
        TransformedEnv(counter(), ActionMask(mask_key="observation")).reset()
    with pytest.raises(KeyError, match="action_mask"):
        TransformedEnv(counter(), ActionMask()).reset()


def twice(td):
    return td.set("action", torch.full(td.shape, 2))


def test_skipped_frames_equal_the_wrappers():
    skipping = TransformedEnv(GymEnv("CartPole-v1"), FrameSkipTransform(3))
    assert_same(
        seeded_rollout(general(skipping), 30),
        seeded_rollout(general(GymEnv("CartPole-v1", frame_skip=3)), 30),
    )


@pytest.mark.parametrize("use_buffers", [None, False])
def test_each_of_a_batch_stops_skipping_at_its_own_end(use_buffers):
    batch = SerialEnv(2, [lambda: counter(4), lambda: counter(5)], use_buffers=use_buffers)
    ours = TransformedEnv(batch, FrameSkipTransform(3)).rollout(5, twice, break_when_any_done=False)
    each = [GymWrapper(Counter(length), True, frame_skip=3) for length in (4, 5)]
    assert_same(ours, torch.stack([env.rollout(5, twice, break_when_any_done=False) for env in each]))


def test_skipping_in_our_vector_equals_skipping_in_each_environment():
    ours = TransformedEnv(GymEnv("CartPole-v1", num_envs=3), FrameSkipTransform(4))
    assert_same(
        seeded_rollout(ours, 12), seeded_rollout(general(GymEnv("CartPole-v1", num_envs=3, frame_skip=4)), 12)
    )


@pytest.mark.parametrize("padding", ["same", "constant"])
def test_a_buffer_of_single_frames_gives_the_stacks_that_the_policy_saw(padding):
    frames = envs.CatFrames(3, -1, ["observation"], ["stack"], padding)
    steps = seeded_rollout(TransformedEnv(counter(5), frames), 20).set("row", torch.arange(20))
    transform, sampler = frames.make_rb_transform_and_sampler(50, traj_key=("collector", "traj_ids"))
    rb = ReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler, transform=transform, batch_size=50)
    rb.extend(steps)
    drawn = rb.sample()
    assert drawn.shape == (50,)
    assert "stack" not in rb.storage[:]
    assert set((drawn["row"] % 5).tolist()) == {2, 3, 4}
    assert (drawn == steps[drawn["row"]]).all()
    with pytest.raises(ValueError, match="whole slice"):
        frames.make_rb_transform_and_sampler(50, strict_length=False)


class Line(EnvBase):
    """It has no state of its own."""

    batch_locked = False

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(x=Unbounded((1,)))
        self.state_spec, self.action_spec = self.observation_spec.clone(), Bounded(-9, 9, (1,))

    def _reset(self, tensordict):
        size = () if tensordict is None else tensordict.shape
        return TensorDict(x=torch.zeros(*size, 1), batch_size=size)

    def _step(self, tensordict):
        x = tensordict["x"] + tensordict["action"]
        return TensorDict(x=x, reward=x, done=x > 99, batch_size=tensordict.shape)

    def _set_seed(self, seed):
        pass

    def draw(self, tensordict, side):
        return tensordict["x"][..., None, None].expand(*tensordict.shape, side, side, 3)


def test_skipping_carries_state_on_and_inverts_an_action_once():
    halved = envs.ObservationNorm(0.0, 2.0, [], in_keys_inv=["action"])
    env = TransformedEnv(Line(), Compose(halved, RewardSum(), FrameSkipTransform(3), StepCounter()))
    after = env.rollout(2, actions=torch.full((2, 1), 2.0))["next"]
    found = [after[key].flatten().tolist() for key in ("x", "reward", "episode_reward", "step_count")]
    assert found == [[3, 6], [1 + 2 + 3, 4 + 5 + 6], [6, 21], [1, 2]]


class Doubled(envs.Transform):
    def _apply_transform(self, value):
        return torch.cat([value, value], -1)

    def _inv_apply_transform(self, value):
        return value[..., :1]

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)

    @_apply_to_composite
    def transform_observation_spec(self, spec):
        return Unbounded(2 * spec.shape[-1])

    @_apply_to_composite_inv
    def transform_input_spec(self, spec):
        return spec.expand(2)


def test_a_transform_describes_one_entry_at_a_time():
    env = TransformedEnv(Line(), Doubled(["x"], [("wide", "x")], ["action"], ["push"]))
    check_env_specs(env)
    assert env.observation_spec["wide", "x"].shape == env.full_action_spec["push"].shape == (2,)
    assert env.action_keys == ["push"]


def test_gradients_flow_through_a_rollout_of_any_batch_size():
    env = TransformedEnv(Line(), envs.CatTensors(["x"], "seen", del_keys=False))
    push = torch.ones(1, requires_grad=True)
    start = env.reset(TensorDict(batch_size=[5]))
    steps = env.rollout(3, lambda td: td.set("action", push.expand(5, 1)), tensordict=start, auto_reset=False)
    steps["next", "reward"].sum().backward()
    assert steps.shape == (5, 3)
    assert push.grad == 5 * (1 + 2 + 3)


SHAPING = {
    "bytes": lambda m: m.DTypeCastTransform(torch.uint8, torch.float32),
    "floats": lambda m: m.DTypeCastTransform(torch.float32, torch.float64, ["observation"], ["wide"]),
    "flat": lambda m: m.FlattenObservation(-3, -2),
    "flat from the start": lambda m: m.FlattenObservation(1, 2, out_keys=["rows"], allow_positive_dim=True),
}


@pytest.mark.parametrize("name", SHAPING)
def test_casts_and_flattening_match_torchrl(name):
    theirs = pytest.importorskip("torchrl.envs")

    def make():
        return GymWrapper(Copied(), True, from_pixels=True)

    stored = make().rollout(3, twice)
    rows = [SHAPING[name](theirs)(row.exclude("next")) for row in stored.clone().unbind(0)]
    for wrap in (lambda env: env, general):
        env = wrap(TransformedEnv(make(), SHAPING[name](envs)))
        assert_same(env.rollout(3, twice).exclude("next"), torch.stack(rows))
        check_env_specs(env)
    check_env_specs(TransformedEnv(SerialEnv(2, make), SHAPING[name](envs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_turns_actions_back(dtype):
    env = TransformedEnv(GymEnv("Pendulum-v1"), DTypeCastTransform(torch.float32, dtype))
    check_env_specs(env)
    assert env.action_spec.dtype == env.rollout(2)["next", "reward"].dtype == dtype


def test_a_cast_leaves_the_end_flags():
    env = TransformedEnv(
        counter(), Compose(envs.InitTracker(), DTypeCastTransform(torch.bool, torch.float32))
    )
    for steps in (env.rollout(2), general(env).rollout(2)):
        assert (steps["is_init"].dtype, steps["next", "done"].dtype) == (torch.float32, torch.bool)


def test_flattening_keeps_out_of_the_batch():
    with pytest.raises(ValueError, match="allow_positive_dim"):
        FlattenObservation(0, 1)
    with pytest.raises(ValueError, match="dimension of the batch"):
        TransformedEnv(SerialEnv(2, counter), FlattenObservation(-2, -1, ["observation"])).reset()


def test_reward_sum_checks_its_reset_keys():
    env = TransformedEnv(counter(2), RewardSum(reset_keys=["_reset"]))
    assert (
        env.rollout(4, twice, break_when_any_done=False)["next", "episode_reward"].tolist() == [[2], [4]] * 2
    )
    with pytest.raises(ValueError, match="reset_keys"):
        TransformedEnv(counter(), RewardSum(reset_keys=[("team", "_reset")])).reset()


@pytest.mark.parametrize("batch", [lambda make: make(), lambda make: SerialEnv(2, make)])
def test_rendering_equals_from_pixels(batch):
    env = TransformedEnv(batch(counter), PixelRenderTransform())
    env.base_env.reset()  # As from_pixels does.
    expected = seeded_rollout(batch(lambda: GymWrapper(Counter(), True, from_pixels=True)), 6, twice)
    assert_same(seeded_rollout(env, 6, twice), expected)
    check_env_specs(env)
    env.transform.switch()
    assert "pixels" not in env.rollout(2)
    check_env_specs(env)


def test_one_image_of_a_whole_batch_is_recorded():
    recorder = VideoRecorder(None, "video")
    first = PixelRenderTransform(preproc=lambda images: images[0][::-1])
    env = TransformedEnv(SerialEnv(2, [lambda: counter(9), lambda: counter(2)]), Compose(first, recorder))
    steps = env.rollout(3, break_when_any_done=False)
    bare = Counter(9)
    bare.reset()
    for t in range(3):
        bare.step(0)
        np.testing.assert_array_equal(steps[1, t]["next", "pixels"], bare.render()[::-1])
    assert recorder.obs[-1].movedim(0, -1).tolist() == bare.render()[::-1].tolist()


def test_an_environment_without_state_renders_what_it_is_given():
    env = TransformedEnv(
        Line(), PixelRenderTransform("image", render_method="draw", pass_tensordict=True, side=2)
    )
    assert env.observation_spec["image"].shape == (2, 2, 3)
    assert env.rollout(2, actions=torch.ones(2, 1))["next", "image"][:, 0, 0, 0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="render_method"):
        TransformedEnv(Line(), PixelRenderTransform()).reset()
