"""``VideoRecorder``, beside TorchRL's and on the Atari emulator."""

import pytest
import torch
from tensordict import TensorDict

from rlrs.envs import Compose, GymEnv, GymWrapper, StepCounter, TransformedEnv
from rlrs.record import VideoRecorder
from tests.envs.toys import Counter


class Videos(list):
    def log_video(self, name, video, step, **options):
        self.append((name, step, options, video))


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3), (3, 6, 8), (1, 6, 8), (6, 8, 1), (5, 6, 8, 3)])
@pytest.mark.parametrize("options", [{}, {"skip": 2, "fps": 5}, {"make_grid": True}, {"max_frames": 3}])
def test_videos_equal_torchrls(shape, options):
    theirs = pytest.importorskip("torchrl.record")
    frames = torch.randint(256, (4, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    logs = Videos(), Videos()
    for kind, log in zip((VideoRecorder, theirs.VideoRecorder), logs, strict=True):
        recorder = kind(log, "play", **options)
        for suffix in (None, "late"):
            for frame in frames:
                assert torch.equal(recorder(TensorDict(pixels=frame))["pixels"], frame)
            recorder.dump(suffix)
        recorder.dump()
    assert len(logs[0]) == 2
    for ours, other in zip(*logs, strict=True):
        assert ours[:3] == other[:3]
        assert torch.equal(ours[3], other[3])


def test_cropping_takes_the_middle_and_pads_with_black():
    recorder = VideoRecorder(None, None, center_crop=4)
    recorder(TensorDict(pixels=torch.arange(1, 17).view(2, 8)))
    assert recorder.obs[0].tolist() == [[[0] * 4, [3, 4, 5, 6], [11, 12, 13, 14], [0] * 4]]


def test_an_episode_is_dumped_when_it_ends_or_when_asked():
    pytest.importorskip("ale_py")
    log = Videos()
    recorder = VideoRecorder(log, "pong", skip=1, dump_on_done=True)
    env = TransformedEnv(GymEnv("ALE/Pong-v5"), Compose(StepCounter(4), recorder))
    steps = env.rollout(10)
    shown = torch.cat([steps["pixels"][:1], steps["next", "pixels"]])
    assert torch.equal(log[0][3][0], shown.permute(0, 3, 1, 2))
    env.rollout(2)
    env.transform.dump(step=40)
    assert [(step, video.shape[1]) for _, step, _, video in log] == [(0, 5), (40, 3)]


def test_a_recorder_dumps_every_episode_of_an_environment_that_was_wrapped_again():
    log = Videos()
    recorder = VideoRecorder(log, "play", skip=1)
    env = TransformedEnv(TransformedEnv(GymWrapper(Counter(9), from_pixels=True), recorder), StepCounter())
    for steps in (2, 3):
        env.rollout(steps)
        recorder.dump()
    assert [video.shape[1] for *_, video in log] == [3, 4]


def test_what_is_no_image_is_refused():
    with pytest.raises(ValueError, match=r"\[4, 6, 8\]"):
        VideoRecorder(None, None)(TensorDict(pixels=torch.zeros(4, 6, 8)))
    with pytest.raises(ValueError, match="skip"):
        VideoRecorder(None, None, skip=0)
