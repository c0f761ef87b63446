import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rlrs.envs as ours
from rlrs.data import Bounded, Unbounded
from rlrs.envs import (
    CatFrames,
    Compose,
    EndOfLifeTransform,
    EnvCreator,
    GymEnv,
    GymWrapper,
    NoopResetEnv,
    ObservationNorm,
    Resize,
    RewardScaling,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    check_env_specs,
)
from tests.envs.toys import Copied, Counter, Nothing, assert_same, counter, general, seeded_rollout

OBS = ["observation"]
PIXELS = {"from_pixels": True}

# Each takes the package, so that the same line builds TorchRL's transforms.
ON_STATES = {
    "StepCounter": lambda m: [m.StepCounter(3)],
    "StepCounter without a limit": lambda m: [m.StepCounter(step_count_key="t")],
    "StepCounter that leaves done": lambda m: [m.StepCounter(2, update_done=False)],
    "RewardSum": lambda m: [m.RewardScaling(1.0, 0.5), m.RewardSum()],
    "RewardSum renamed both ways": lambda m: [
        m.RewardSum(),
        m.RenameTransform(["episode_reward"], ["x"], ["episode_reward"], ["x"]),
    ],
    "CatTensors of a tuple": lambda m: [
        m.RewardSum(),
        m.CatTensors((*OBS, "episode_reward"), del_keys=False),
    ],
    "InitTracker": lambda m: [m.InitTracker()],
    "CatTensors": lambda m: [m.RewardSum(), m.CatTensors(["observation", "episode_reward"], del_keys=False)],
    "CatTensors of mixed dtypes": lambda m: [
        m.StepCounter(),
        m.CatTensors([*OBS, "step_count"], "x", del_keys=False),
    ],
    "ObservationNorm": lambda m: [
        m.ObservationNorm(torch.tensor([1.0, 2]), torch.tensor([3.0, 4]), OBS, ["x"])
    ],
    "standard normal": lambda m: [m.ObservationNorm(0.5, 3.0, OBS, standard_normal=True)],
    "RewardClipping": lambda m: [m.RewardClipping(0.5, 1.5)],
    "RewardScaling": lambda m: [m.RewardScaling(1.0, 3.0, standard_normal=True)],
    "ClipTransform": lambda m: [m.ClipTransform(OBS, high=2.0)],
    "SignTransform": lambda m: [m.SignTransform(["reward", *OBS])],
    "ExcludeTransform": lambda m: [m.InitTracker(), m.ExcludeTransform("observation")],
    "RenameTransform": lambda m: [m.RenameTransform(OBS, [("a", "b")])],
    "RenameTransform that copies": lambda m: [m.RenameTransform(OBS, ["x"], create_copy=True)],
    "UnsqueezeTransform": lambda m: [m.UnsqueezeTransform(-2, in_keys=OBS)],
    "CatFrames": lambda m: [m.CatFrames(3, -1, OBS)],
    "CatFrames with a constant": lambda m: [m.CatFrames(2, -1, OBS, ["x"], "constant", -1)],
}
ON_PIXELS = {
    "ToTensorImage": lambda m: [m.ToTensorImage()],
    "GrayScale": lambda m: [m.ToTensorImage(), m.GrayScale(), m.CatFrames(4, -3)],
    "GrayScale of bytes": lambda m: [m.ToTensorImage(False, dtype=torch.uint8), m.GrayScale()],
}
CHAINS = ON_STATES | ON_PIXELS


def build(m, name, batched, extra=()):
    options = {"categorical_action_encoding": True, **(PIXELS if name in ON_PIXELS else {})}
    makers = [lambda length=length: m.GymWrapper(Copied(length), **options) for length in (4, 5)]
    return m.TransformedEnv(
        m.SerialEnv(2, makers) if batched else makers[0](), m.Compose(*CHAINS[name](m), *extra)
    )


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("batched", [False, True])
def test_arrays_and_tensors_give_the_same_steps_within_the_specs(name, batched):
    fast, slow = build(ours, name, batched), build(ours, name, batched, [Nothing()])
    assert fast._has_arrays()
    assert not slow._has_arrays()
    assert_same(seeded_rollout(fast, 12), seeded_rollout(slow, 12))
    check_env_specs(fast)


@pytest.mark.parametrize("name", [*ON_STATES])
@pytest.mark.parametrize("batched", [False, True])
def test_steps_equal_torchrl(name, batched):
    theirs = build(pytest.importorskip("torchrl.envs"), name, batched)
    data = seeded_rollout(build(ours, name, batched), 12)
    expected = seeded_rollout(theirs, 12, actions=data["action"].unbind(-1))
    assert_same(data, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ON_PIXELS)
def test_images_equal_torchrl(name):
    theirs = pytest.importorskip("torchrl.envs")
    pytest.importorskip("ale_py")
    envs = [m.TransformedEnv(m.GymEnv("ALE/Pong-v5"), m.Compose(*ON_PIXELS[name](m))) for m in (ours, theirs)]
    data = seeded_rollout(envs[0], 3)
    assert_same(data, seeded_rollout(envs[1], 3, actions=data["action"]))


def test_double_to_float_and_inverses_equal_torchrl():
    pytest.importorskip("dm_control")

    def make(m, *extra):
        parts = [
            m.RewardSum(),
            m.CatTensors(["velocity", "position"], "observation"),
            m.DoubleToFloat(),
            m.ObservationNorm(0.0, 2.0, [], in_keys_inv=["action"]),
            m.ClipTransform(in_keys_inv=["action"], low=-0.5, high=0.5),
            m.RenameTransform([], [], ["action"], ["torque"]),
        ]
        return m.TransformedEnv(m.DMControlEnv("cheetah", "run"), m.Compose(*parts, *extra))

    env = make(ours)
    assert env._has_arrays()
    assert env.full_action_spec["torque"].high.tolist() == [2] * 6
    check_env_specs(env)
    data = seeded_rollout(env, 6)
    assert_same(data, seeded_rollout(make(ours, Nothing()), 6))
    assert_same(data, seeded_rollout(make(pytest.importorskip("torchrl.envs")), 6, actions=data["torque"]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    limit=st.integers(1, 7),
    frames=st.integers(1, 4),
)
def test_counts_sums_and_stacks_follow_each_environments_own_episodes(lengths, limit, frames):
    base = SerialEnv(len(lengths), [lambda length=length: counter(length) for length in lengths])
    parts = StepCounter(limit), ours.RewardSum(), ours.InitTracker(), CatFrames(frames, -1, OBS, ["stack"])
    data = TransformedEnv(base, Compose(*parts)).rollout(12, break_when_any_done=False)
    for length, steps in zip(lengths, data, strict=True):
        episode, t, total = 1, 0, 0
        for step in steps:
            assert step["is_init"].item() == (t == 0)
            t, total, after = t + 1, total + step["action"].item(), step["next"]
            assert (after["step_count"].item(), after["episode_reward"].item()) == (t, total)
            assert after["stack"].tolist() == [
                x for k in range(t - frames + 1, t + 1) for x in (episode, max(k, 0))
            ]
            assert (after["terminated"].item(), after["truncated"].item()) == (t == length, t == limit)
            if t in (length, limit):
                episode, t, total = episode + 1, 0, 0


@pytest.mark.parametrize("padding", ["same", "constant"])
def test_cat_frames_stacks_stored_steps_as_it_does_live_ones(padding):
    base = SerialEnv(2, [lambda: counter(3), lambda: counter(5)])
    live = seeded_rollout(TransformedEnv(base, CatFrames(3, -1, OBS, ["x"], padding)), 9)
    offline = CatFrames(3, -1, [*OBS, ("next", *OBS)], ["x", ("next", "x")], padding)
    assert_same(offline(live.exclude("x", ("next", "x"))), live)


def test_resize_equals_pillow():
    image_module = pytest.importorskip("PIL.Image")
    image = torch.rand(2, 1, 30, 40, generator=torch.Generator().manual_seed(0))
    resized = Resize(7, 9)(TensorDict(pixels=image))["pixels"]
    expected = image_module.fromarray(image[1, 0].numpy()).resize((9, 7), image_module.BILINEAR)
    np.testing.assert_allclose(resized[1, 0], expected, atol=1e-5)
    as_bytes = Resize(7, 9)(TensorDict(pixels=(image * 255).round().byte()))["pixels"]
    assert as_bytes.dtype == torch.uint8
    assert (as_bytes - resized * 255).abs().max() <= 1


def test_the_atari_chain_runs_on_arrays_within_its_specs():
    pytest.importorskip("ale_py")

    def make(*extra):
        parts = [
            NoopResetEnv(5),
            EndOfLifeTransform(),
            ours.ToTensorImage(),
            ours.GrayScale(),
            Resize(84, 84),
        ]
        return TransformedEnv(
            GymEnv("ALE/Breakout-v5", frame_skip=4), Compose(*parts, CatFrames(4, -3), *extra)
        )

    env = make()
    assert env._has_arrays()
    check_env_specs(env)
    data = seeded_rollout(env, 4)
    assert data["pixels"].shape == (4, 4, 84, 84)
    assert data["lives"].tolist() == [5] * 4
    assert_same(data, seeded_rollout(make(Nothing()), 4))


@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_end_of_life_marks_each_lost_life(wrap):
    base = SerialEnv(2, [lambda: counter(5), lambda: counter(3)])
    env = wrap(TransformedEnv(base, EndOfLifeTransform(eol_attribute="unwrapped.lives")))
    after = env.rollout(6, break_when_any_done=False)["next"]
    assert after["lives"].tolist() == [[3, 2, 2, 1, 1, 3], [3, 2, 2, 3, 2, 2]]
    assert after["end-of-life"].squeeze(-1).tolist() == [[0, 1, 0, 1, 1, 0], [0, 1, 1, 0, 1, 1]]


@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_noop_reset_starts_episodes_later(wrap):
    env = wrap(TransformedEnv(counter(4), Compose(NoopResetEnv(2, random=False), StepCounter())))
    data = env.rollout(3, break_when_any_done=False)
    assert data["observation"].tolist() == [[1, 2], [1, 3], [2, 2]]
    assert data["step_count"].flatten().tolist() == [0, 1, 0]
    with pytest.raises(RuntimeError, match="Lower noops"):
        wrap(TransformedEnv(counter(2), NoopResetEnv(3, random=False))).reset()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_vec_norm_equals_torchrl(wrap):
    theirs = pytest.importorskip("torchrl.envs")
    envs = [
        m.TransformedEnv(m.GymWrapper(Copied(), True), m.VecNorm(decay=0.9, new_api=False))
        for m in (ours, theirs)
    ]
    data = seeded_rollout(wrap(envs[0]), 20)
    assert_same(data, seeded_rollout(envs[1], 20, actions=data["action"]), rtol=1e-3, atol=1e-3)


def test_vec_norm_counts_only_real_observations_and_can_be_saved_and_frozen():
    def make():
        return TransformedEnv(
            SerialEnv(2, [lambda: counter(2), lambda: counter(9)]), VecNorm(OBS, ["x"], decay=1)
        )

    env = make()
    data = env.rollout(7, break_when_any_done=False)
    seen = torch.cat(
        [data["next", "observation"].flatten(0, 1), data["observation"][data["observation"][..., 1] == 0]]
    )
    torch.testing.assert_close(env.transform.loc["observation"], seen.mean(0))
    torch.testing.assert_close(env.transform.scale["observation"], seen.std(0, correction=0))
    twin = make()
    twin.load_state_dict(env.state_dict())
    twin.transform.freeze()
    data = twin.rollout(2)
    torch.testing.assert_close(data["x"], env.transform.to_observation_norm()(data.select(*OBS))["x"])


def test_an_env_creators_copies_share_vec_norm_statistics_across_processes():
    creator = EnvCreator(lambda: TransformedEnv(counter(9), VecNorm(OBS, decay=1)))
    batch = ours.ParallelEnv(2, creator)
    batch.rollout(4)
    batch.close()
    assert creator().transform.get_extra_state()["observation"][:, 1].tolist() == [10, 20, 60]


@pytest.mark.parametrize("standard_normal", [False, True])
def test_init_stats_standardizes_and_its_result_loads_into_a_new_env(standard_normal):
    def make():
        norm = ObservationNorm(in_keys=OBS, standard_normal=standard_normal)
        return TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), Compose(StepCounter(), norm))

    env, twin = make(), make()
    with pytest.raises(RuntimeError, match="init_stats"):
        env.reset()
    twin.load_state_dict(env.state_dict())
    env.set_seed(3)
    torch.manual_seed(0)
    env.transform[1].init_stats(50, (0, 1), cat_dim=1)
    check_env_specs(env)
    twin.load_state_dict(env.state_dict())
    observations = seeded_rollout(twin, 50)["observation"].flatten(0, 1)
    torch.testing.assert_close(observations.mean(0), torch.zeros(3), atol=1e-4, rtol=0)
    torch.testing.assert_close(observations.std(0), torch.ones(3), atol=1e-4, rtol=0)


class Squared(Transform):
    """As a TorchRL user writes one."""

    def __init__(self):
        super().__init__(in_keys=OBS, out_keys=["squared"], in_keys_inv=["action"], out_keys_inv=["action"])

    def _apply_transform(self, obs):
        return obs.pow(2)

    def _inv_apply_transform(self, action):
        return torch.ones_like(action)

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec):
        observation_spec["squared"] = Unbounded(self.parent.observation_spec["observation"].shape)
        return observation_spec


def test_a_users_transform_works_between_built_in_ones():
    env = TransformedEnv(counter(), Compose(StepCounter(2), Squared(), RewardScaling(0, 10)))
    check_env_specs(env)
    data = env.rollout(3, actions=[0, 2, 0], break_when_any_done=False)
    assert torch.equal(data["squared"], data["observation"] ** 2)
    assert data["action"].tolist() == [0, 2, 0]
    assert data["next", "reward"].flatten().tolist() == [10, 10, 10]


def test_a_users_subclass_of_a_built_in_transform_and_a_function_get_tensors():
    class Checked(RewardScaling):
        def _apply_transform(self, reward):
            return reward.mul(3)

    env = TransformedEnv(counter(), Checked(0, 1)).append_transform(
        lambda td: td.set("n", td["observation"].norm())
    )
    assert env.rollout(1, actions=[2])["next"].select("reward", "n").to_dict() == {"reward": 6, "n": 2**0.5}


def test_transforms_are_inserted_indexed_and_cloned():
    env = counter().append_transform(StepCounter(2))
    assert env.rollout(9).shape == (2,)
    assert env.insert_transform(0, RewardScaling(0, 2)).append_transform(ours.RewardSum()) is env
    assert [type(part).__name__ for part in env.transform] == ["RewardScaling", "StepCounter", "RewardSum"]
    assert env.transform[-1].parent.observation_keys == ["observation", "step_count"]
    assert env.transform[1].parent.observation_keys == ["observation"]
    with pytest.raises(AttributeError, match="clone"):
        TransformedEnv(counter(), env.transform)
    for transform in (env.transform.clone(), env.transform[:]):
        data = TransformedEnv(counter(), transform).rollout(9, actions=[1] * 9)
        assert data["next", "episode_reward"].flatten().tolist() == [2, 4]
    assert len(TransformedEnv(env, ours.InitTracker()).transform) == 4
    assert env.length == 4
    env.close()
    assert env.is_closed


def test_a_whole_group_can_be_excluded():
    parts = ours.RenameTransform(OBS, [("a", "b")], create_copy=True), ours.ExcludeTransform("a")
    env = TransformedEnv(counter(), Compose(*parts))
    check_env_specs(env)
    assert "a" not in env.rollout(2)


def grouped(*parts):
    """Observes ``("g", "a")``, and ``("g", "b")``, which is its double."""
    first = ObservationNorm(0, 2, OBS, [("g", "b")]), ours.RenameTransform(OBS, [("g", "a")])
    return TransformedEnv(counter(), Compose(*first, *parts))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.CatTensors([("g", "a"), ("g", "b")]),
        lambda: ours.ExcludeTransform(("g", "a"), ("g", "b")),
        lambda: ours.RenameTransform([("g", "a"), ("g", "b")], ["a", "b"]),
    ],
)
def test_a_group_goes_with_its_last_entry_in_both_loops(make):
    for env in (grouped(make()), grouped(make(), Nothing())):
        step = env.rollout(1)
        assert not any("g" in part for part in (env.observation_spec, step, step["next"]))


def test_an_entry_can_take_the_name_of_its_group():
    env = grouped(ours.ExcludeTransform(("g", "b")), ours.RenameTransform([("g", "a")], ["g"]))
    assert env.rollout(2)["g"].tolist() == [[1, 0], [1, 1]]


def test_a_transform_of_a_whole_group_changes_the_spec_of_each_entry():
    env = grouped(ours.ClipTransform(["g"], ["h"], low=0, high=1.5))
    check_env_specs(env)
    assert env.observation_spec["h", "b"].high.tolist() == [1.5, 1.5]


@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_a_stack_of_rewards_outlives_another_environments_reset(wrap):
    base = SerialEnv(2, [lambda: counter(2), lambda: counter(9)])
    env = wrap(TransformedEnv(base, CatFrames(2, -1, ["reward"], ["x"], "constant")))
    data = env.rollout(4, actions=[[a, a] for a in (1, 2, 1, 2)], break_when_any_done=False)
    assert data["next", "x"].tolist() == [[[0, 1], [1, 2], [0, 1], [1, 2]], [[0, 1], [1, 2], [2, 1], [1, 2]]]


def test_a_stack_starts_again_only_for_the_agents_that_reset():
    def agents(**entries):
        return TensorDict(agents=TensorDict(entries, batch_size=2))

    stack = CatFrames(2, -1, [("agents", "x")])
    stack._reset(TensorDict(), agents(x=[[1], [1]]))
    stack._call(agents(x=[[2], [2]]))
    fresh = stack._reset(agents(_reset=[[True], [False]]), agents(x=[[7], [7]]))
    assert fresh["agents", "x"].tolist() == [[7, 7], [1, 2]]


def test_stored_steps_are_stacked_along_the_dimension_named_time():
    data = seeded_rollout(SerialEnv(2, [lambda: counter(3), lambda: counter(5)]), 7)
    stack = CatFrames(3, -1, OBS, ["x"])
    assert torch.equal(stack(data.transpose(0, 1))["x"].transpose(0, 1), stack(data.copy())["x"])


@pytest.mark.filterwarnings("ignore:Nested TransformedEnvs")
def test_composes_are_flattened_where_torchrl_flattens_them():
    def layouts(m):
        def nested():
            return m.Compose(m.Compose(m.RewardSum(), m.InitTracker()), m.DoubleToFloat())

        def env():
            return m.TransformedEnv(m.GymEnv("Pendulum-v1"), m.Compose(m.Compose(m.StepCounter())))

        envs = env().append_transform(nested()), m.TransformedEnv(env(), nested())
        return [[type(part).__name__ for part in each.transform] for each in envs]

    assert layouts(ours) == layouts(pytest.importorskip("torchrl.envs"))


@pytest.mark.parametrize("attach", [TransformedEnv, TransformedEnv.append_transform])
def test_a_transform_is_not_taken_from_another_environment(attach):
    for first in (counter(), TransformedEnv(counter())):
        shared = Compose(StepCounter(2))
        owner = TransformedEnv(first, shared)
        with pytest.raises(AttributeError, match="clone"):
            attach(TransformedEnv(counter()), shared)
        assert shared[0].container is owner


def test_specs_assigned_to_an_environment_outlast_wrapping():
    inner = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter())
    inner.action_spec = Bounded(-0.5, 0.5, (1,))
    assert TransformedEnv(inner, ours.InitTracker()).action_spec.high.item() == 0.5


def test_a_part_of_a_compose_can_be_replaced():
    env = TransformedEnv(counter(9), Compose(ours.InitTracker(), StepCounter(2)))
    old = env.transform[-1]
    env.transform[-1] = StepCounter(3)
    assert (len(env.rollout(9)), len(env.transform), old.container) == (3, 2, None)


def test_a_compose_transforms_an_action_spec_as_its_parts_do():
    parts = Compose(ours.RenameTransform([], [], ["action"], ["push"]))
    assert list(parts.transform_action_spec(counter().full_action_spec.clone()).keys()) == ["push"]


def test_transforms_apply_to_stored_rows():
    rows = TensorDict(
        pixels=torch.full((5, 4, 4, 3), 255, dtype=torch.uint8), x=torch.ones(5).double(), batch_size=5
    )
    out = Compose(ours.ToTensorImage(), Resize(2), ours.DoubleToFloat())(rows)
    assert torch.equal(out["pixels"], torch.ones(5, 3, 2, 2))
    assert out["x"].dtype == torch.float32


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: StepCounter(0), ValueError, "max_steps"),
        (lambda: CatFrames(4, 0), ValueError, "negative dim"),
        (lambda: CatFrames(4, -1, as_inverse=True), NotImplementedError, "as_inverse"),
        (lambda: ours.ClipTransform(OBS, low=1, high=0), ValueError, "below"),
        (lambda: ours.SignTransform(["a", "b"], ["c"]), ValueError, "one output key"),
        (
            lambda: TransformedEnv(counter(), ours.ToTensorImage()).rollout(1),
            KeyError,
            "ToTensorImage needs 'pixels'",
        ),
        (
            lambda: TransformedEnv(GymWrapper(Counter(), **PIXELS), ours.GrayScale()).reset(),
            ValueError,
            "ToTensorImage",
        ),
        (lambda: Resize(0), ValueError, "at least 1"),
        (lambda: VecNorm(decay=2), ValueError, "decay"),
        (lambda: grouped(VecNorm(["g"])).reset(), TypeError, "list its entries"),
        (lambda: grouped(CatFrames(2, -1, ["g"])).reset(), TypeError, "list its entries"),
        (lambda: CatFrames(2, -1, OBS)(counter().rollout(2).exclude("next")), KeyError, "CatFrames needs"),
        (
            lambda: grouped(ours.RewardSum(), ours.RenameTransform(["episode_reward"], ["x"])).rollout(2),
            KeyError,
            "create_copy",
        ),
        (lambda: TransformedEnv(Counter()), TypeError, "GymWrapper"),
        (lambda: Compose(StepCounter), TypeError, "Expected a Transform"),
    ],
)
def test_mistakes_get_clear_errors(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
