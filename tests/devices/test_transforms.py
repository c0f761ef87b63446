import pickle

import pytest
import torch

from rlrs import envs
from rlrs.data import Binary, Categorical, LazyTensorStorage, ReplayBuffer, SliceSampler, Unbounded
from rlrs.envs import EnvCreator, TransformedEnv, check_env_specs, transforms
from rlrs.modules import GRUModule
from rlrs.record import PixelRenderTransform, VideoRecorder
from tests.devices.device import CPU, DEVICE, assert_on, syncs
from tests.devices.worlds import Fleet, MaskedFleet, actor, assert_matches, pendulum, run

OBSERVED = ["observation"]
LOC, SCALE = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1.0, 2.0, 4.0])


class Shift(envs.Transform):
    def __init__(self):
        super().__init__(OBSERVED, ["shifted"])
        self.register_buffer("shift", LOC.clone())

    def _apply_transform(self, value):
        return value + self.shift


class Double(envs.ObservationTransform):
    def _apply_transform(self, value):
        return value * 2


def image(*more):
    return envs.Compose(envs.ToTensorImage(), *more)


# Each is made on the host. The name's first word is the class.
TRANSFORMS = {
    "CatFrames": lambda: envs.CatFrames(3, -1, OBSERVED, ["stack"]),
    "CatFrames padded": lambda: envs.CatFrames(2, -1, OBSERVED, ["stack"], padding="constant"),
    "CatTensors": lambda: envs.CatTensors(["observation", "clock"], del_keys=False),
    "ClipTransform": lambda: envs.ClipTransform(OBSERVED, None, ["action"], low=0.15, high=0.9),
    "Compose": lambda: envs.Compose(envs.DoubleToFloat(), envs.ObservationNorm(LOC, SCALE, OBSERVED)),
    "DoubleToFloat": envs.DoubleToFloat,
    "DTypeCastTransform": lambda: envs.DTypeCastTransform(torch.uint8, torch.float32),
    "FlattenObservation": lambda: envs.FlattenObservation(-3, -2),
    "FrameSkipTransform": lambda: envs.FrameSkipTransform(2),
    "ExcludeTransform": lambda: envs.ExcludeTransform("pixels"),
    "GrayScale": lambda: image(envs.GrayScale()),
    "InitTracker": envs.InitTracker,
    "ObservationNorm": lambda: envs.ObservationNorm(LOC, SCALE, OBSERVED, standard_normal=True),
    "ObservationNorm of actions": lambda: envs.ObservationNorm(0.1, 2.0, [], in_keys_inv=["action"]),
    "ObservationTransform": Double,
    "RenameTransform": lambda: envs.RenameTransform(["clock"], [("time", "now")]),
    "Resize": lambda: image(envs.Resize(2, 3)),
    "Resize nearest": lambda: envs.Resize(3, 3, "nearest"),
    "RewardClipping": lambda: envs.RewardClipping(-1, 1),
    "RewardScaling": lambda: envs.RewardScaling(torch.tensor([1.0]), torch.tensor([0.5])),
    "RewardSum": envs.RewardSum,
    "SignTransform": lambda: envs.SignTransform(["reward"]),
    "StepCounter": lambda: envs.StepCounter(3),
    "TensorDictPrimer": lambda: envs.TensorDictPrimer(
        memory=Unbounded(2), default_value=0.5, expand_specs=True
    ),
    "ToTensorImage": envs.ToTensorImage,
    "Transform": Shift,
    "UnsqueezeTransform": lambda: envs.UnsqueezeTransform(-1, in_keys=["clock"]),
    "VecNorm": lambda: envs.VecNorm(decay=0.9, eps=1e-2),
}
# These ask the host at each step or reset, and take one environment.
SINGLE = {
    "EndOfLifeTransform": lambda: envs.EndOfLifeTransform(eol_attribute="lives"),
    "NoopResetEnv": lambda: envs.NoopResetEnv(1, random=False),
}
NEED_AN_ENVIRONMENT = {"FrameSkipTransform", "InitTracker", "StepCounter"}


def test_every_transform_is_here():
    tested_alone = {"ActionMask", "BurnInTransform", "RandomCropTensorDict", "TransformedEnv"}
    assert {name.split()[0] for name in TRANSFORMS | SINGLE} == set(transforms.__all__) - tested_alone


def test_an_action_mask_is_followed_without_a_wait():
    base = MaskedFleet(DEVICE, allow_done_after_reset=True)
    base.action_spec = Categorical(3, (3, 1), DEVICE)
    base.observation_spec["legal"] = Binary(3, (3, 3), DEVICE, torch.bool)
    options, observe = torch.arange(3, device=DEVICE), base._observe
    base._observe = lambda: observe().set("legal", base.age % 3 == options)
    env = TransformedEnv(base, envs.ActionMask(mask_key="legal"))
    run(env, None, 1)
    with syncs() as found:
        steps = run(env, None)
    assert not found
    assert steps["legal"].cpu().gather(-1, steps["action"].cpu()).all()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_in_an_environment(name):
    make, policy = TRANSFORMS[name], actor(DEVICE)
    on_host = TransformedEnv(Fleet(), make())
    expected = [run(on_host, actor(), steps) for steps in (1, 5)][1]
    # The first has its first reset checked, and a flag read at each step.
    for base, waits in ((Fleet(DEVICE), 1 + 5), (MaskedFleet(DEVICE, allow_done_after_reset=True), 0)):
        env = TransformedEnv(base, make())
        assert {spec.device for spec in env.specs.values(True)} == {DEVICE}
        run(env, policy, 1)
        with syncs() as found:
            steps = run(env, policy, 5)
        assert_matches(steps, expected)
        assert len(found) == waits


@pytest.mark.parametrize("name", ["CatFrames", "Compose", "RewardSum", "StepCounter", "Transform", "VecNorm"])
def test_state_moves_with_a_single_environment(name):
    make = TRANSFORMS[name]
    env, on_host = (TransformedEnv(Fleet(size=()), make()) for _ in range(2))
    run(env, actor(), 1), run(on_host, actor(), 1)
    assert_matches(run(env.to(DEVICE), actor(DEVICE), 3), run(on_host, actor(), 3))
    assert_matches(run(env.to(CPU), actor(), 1), run(on_host, actor(), 1), CPU)


def test_lives_are_counted():
    def play(device):
        env = Fleet(device, ())
        env.length.fill_(5)
        return run(TransformedEnv(env, SINGLE["EndOfLifeTransform"]()), actor(device))

    assert_matches(play(DEVICE), play(None))
    assert play(DEVICE)["next", "end-of-life"].flatten().tolist()[:5] == [False, True, False, True, True]


def test_noops_are_taken_only_after_an_end():
    env = TransformedEnv(MaskedFleet(DEVICE, ()), SINGLE["NoopResetEnv"]())
    env.base_env.length.fill_(4)
    steps = run(env, actor(DEVICE))
    assert_on(steps)
    assert steps["clock"].flatten().tolist() == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name not in NEED_AN_ENVIRONMENT])
def test_in_a_buffer(name):
    def read(device):
        rows = run(Fleet(), actor(), 6)
        rows["reward"] = rows["next", "reward"]
        transform = TRANSFORMS[name]()
        # Only a user's own has to be moved.
        transform = transform.to(device) if name == "Transform" else transform
        buffer = ReplayBuffer(storage=LazyTensorStorage(3, device=device))
        buffer.append_transform(lambda batch: batch.refine_names(None, "time"))
        buffer.append_transform(transform)
        buffer.extend(rows.to(device))
        return buffer[:3]

    assert_matches(read(DEVICE), read(CPU))


def test_state_is_burnt_in_on_the_device():
    rows = run(TransformedEnv(Fleet(), envs.InitTracker()), actor(), 6)
    rows["recurrent_state"] = torch.rand(3, 6, 1, 2)
    burn_in = envs.BurnInTransform(GRUModule(3, 2, in_key="observation", out_key="embedding"), 2)
    expected = burn_in(rows.clone())
    assert_matches(burn_in.to(DEVICE)(rows.to(DEVICE)), expected)


def test_crops_are_taken_on_the_device():
    rows = run(Fleet(), actor(), 6).set("t", torch.arange(6).expand(3, 6))
    crops = envs.RandomCropTensorDict(2)(rows.to(DEVICE))
    times = crops["t"].cpu()
    assert times.diff().tolist() == [[1]] * 3
    assert_matches(crops.exclude("t"), rows.exclude("t").gather(1, times))


def test_an_image_is_rendered_to_the_device():
    def play(device):
        base = Fleet(device)
        base.render = lambda: base._observe()["pixels"].cpu().numpy()
        return run(TransformedEnv(base, PixelRenderTransform("image")), actor(device))

    assert_matches(play(DEVICE), play(None))


def test_frames_are_stacked_in_drawn_slices():
    def draw(device):
        torch.manual_seed(0)
        buffer = ReplayBuffer(
            storage=LazyTensorStorage(16, device=device),
            sampler=SliceSampler(slice_len=2),
            transform=TRANSFORMS["CatFrames"](),
        )
        buffer.extend(run(Fleet(size=()), actor(), 16))
        return buffer.sample(6)

    assert_matches(draw(DEVICE), draw(CPU))


@pytest.mark.parametrize("add", ["construct", "append", "insert", "assign", "device"])
def test_statistics_follow_a_simulator_to_the_device(add):
    norm = TRANSFORMS["ObservationNorm"]()
    if add == "device":
        env = TransformedEnv(pendulum(), norm, device=DEVICE)
    else:
        env = TransformedEnv(pendulum(DEVICE), norm if add == "construct" else None)
    if add == "append":
        env.append_transform(norm)
    elif add == "insert":
        env.insert_transform(0, norm)
    elif add == "assign":
        env.transform = norm
    assert_on(norm)
    on_host = TransformedEnv(pendulum(), TRANSFORMS["ObservationNorm"]())
    assert_matches(run(env, actor(DEVICE)), run(on_host, actor()))
    check_env_specs(env, seed=0)


def test_measured_statistics_are_on_the_device_and_load_anywhere():
    env, on_host = (
        TransformedEnv(Fleet(at), envs.ObservationNorm(in_keys=OBSERVED)) for at in (DEVICE, None)
    )
    env.transform.init_stats(12, (0, 1), 1)
    assert_on(env.transform)
    on_host.load_state_dict(env.state_dict())
    assert_matches(run(env, actor(DEVICE)), run(on_host, actor()))
    for each in (env, on_host):
        each.transform.standard_normal.fill_(True)
    assert_matches(run(env, actor(DEVICE)), run(on_host, actor()))


def test_statistics_on_the_device_serve_rows_on_the_host():
    rows = run(Fleet(), actor())
    norm = TRANSFORMS["ObservationNorm"]
    assert_matches(norm().to(DEVICE)(rows.clone()), norm()(rows.clone()), CPU)


def test_running_statistics_are_read_frozen_and_saved():
    env, on_host = (TransformedEnv(Fleet(at), TRANSFORMS["VecNorm"]()) for at in (DEVICE, None))
    rows = run(Fleet(), actor())
    frozen = env.transform.frozen_copy()
    assert_matches(frozen(rows.to(DEVICE)), rows)
    run(env, actor(DEVICE)), run(on_host, actor())
    assert_matches(env.transform.loc, on_host.transform.loc, CPU)
    assert_matches(env.transform.scale, on_host.transform.scale, CPU)
    expected = on_host.transform.frozen_copy()(rows.clone())
    loaded = TRANSFORMS["VecNorm"]().freeze()
    loaded.load_state_dict(env.transform.state_dict())
    for norm in (frozen, loaded, pickle.loads(pickle.dumps(frozen)), frozen.to_observation_norm()):
        if isinstance(norm, envs.Compose):
            norm = norm[0]
        assert_matches(norm(rows.to(DEVICE)), expected)
        assert_matches(norm(rows.clone()), expected, CPU)


def test_shared_statistics_are_shared_from_a_device():
    def play(device):
        create = EnvCreator(lambda: TransformedEnv(MaskedFleet(device), TRANSFORMS["VecNorm"]()))
        return torch.cat([run(create(), actor(device), 4) for _ in range(2)], 1)

    steps = play(DEVICE)
    assert_matches(steps, play(None))
    assert not torch.allclose(steps["observation"][:, :4].cpu(), steps["observation"][:, 4:].cpu())


def test_a_recorder_keeps_its_frames_on_the_host():
    def record(device):
        recorder = VideoRecorder(None, "video", skip=1)
        run(TransformedEnv(MaskedFleet(device), recorder), actor(device), 5)
        return torch.stack(recorder.obs)

    torch.testing.assert_close(record(DEVICE), record(None))
