"""What each logger leaves behind, read back by other means."""

import io
import re
import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlrs.record import CSVLogger
from rlrs.record.loggers import generate_exp_name, get_logger
from tests.record.stand_ins import install_wandb

# Three frames, each of one grey.
VIDEO = torch.tensor([0, 120, 240], dtype=torch.uint8).view(1, 3, 1, 1, 1).expand(1, 3, 3, 15, 21).clone()


def test_csv_files_are_those_of_torchrl(tmp_path):
    theirs = pytest.importorskip("torchrl.record")
    found = []
    for kind in (CSVLogger, theirs.CSVLogger):
        root = tmp_path / kind.__module__
        logger = kind("run", str(root))
        logger.log_scalar("train/loss", 0.5)
        logger.log_scalar("train/loss", torch.tensor(2), step=70)
        logger.log_scalar("train/loss", 1)
        assert logger.log_metrics(TensorDict(eval={"reward": torch.tensor(3.0)}), 9) == {"eval/reward": 3.0}
        logger.log_hparams({"lr": 0.1, "env": "a, b"})
        logger.log_video("play", VIDEO, step=4)
        assert torch.equal(torch.load(root / "run/videos/play_4.pt"), VIDEO)
        found.append({path.relative_to(root): path.read_text() for path in root.rglob("*.[ct][sx][vt]")})
    assert found[0] == found[1]
    assert len(found[0]) == 3


def test_a_log_stays_in_its_folder_when_the_working_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logger = CSVLogger("ALE/Pong-v5")
    monkeypatch.chdir(tmp_path / "csv_logs")
    logger.log_scalar("loss", np.ones(1))
    assert (tmp_path / "csv_logs/ALE/Pong-v5/scalars/loss.csv").read_text() == "0,1.0\n"


def test_a_memmap_video_holds_the_frames(tmp_path):
    CSVLogger("run", tmp_path, video_format="memmap").log_video("play", VIDEO)
    assert (tmp_path / "run/videos/play_0.memmap").read_bytes() == VIDEO.numpy().tobytes()


def test_a_gif_plays_the_frames(tmp_path):
    images = pytest.importorskip("PIL.Image")
    CSVLogger("run", tmp_path, video_format="gif").log_video("play", VIDEO[:, :, :1], fps=10)
    with images.open(tmp_path / "run/videos/play_0.gif") as gif:
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((21, 15), 3, 100)
        gif.seek(1)
        assert gif.convert("RGB").getpixel((0, 0)) == (120, 120, 120)


def test_an_mp4_plays_the_frames(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    get_logger("csv", str(tmp_path), "run").log_video("play", VIDEO, fps=10)
    facts, *frames = ffmpeg.read_frames(str(tmp_path / "run/videos/play_0.mp4"))
    assert (facts["size"], facts["fps"]) == ((22, 16), 10)
    assert [frame[0] for frame in frames] == pytest.approx([0, 120, 240], abs=6)


def test_bad_input_is_refused_and_writes_nothing(tmp_path, monkeypatch):
    logger = CSVLogger("run", tmp_path, video_format="mp4")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    for call, error, words in [
        (lambda: logger.log_scalar("../../up", 1), ValueError, "outside"),
        (lambda: logger.log_scalar(str(tmp_path / "root"), 1), ValueError, "outside"),
        (lambda: CSVLogger("../run", tmp_path / "logs"), ValueError, "log_dir"),
        (lambda: CSVLogger(str(tmp_path / "run"), tmp_path / "logs"), ValueError, "log_dir"),
        (lambda: get_logger("tensorboard", str(tmp_path / "logs"), "../run"), ValueError, "log_dir"),
        (lambda: logger.log_metrics({"loss": torch.ones(2)}), ValueError, r"'loss' .* \[2\]"),
        (lambda: logger.log_scalar("loss", 1, step="last"), ValueError, "last"),
        (lambda: logger.log_scalar("loss", "=1+1"), ValueError, "float"),
        (lambda: logger.log_video("play", VIDEO[0]), ValueError, r"\[3, 3, 15, 21\]"),
        (lambda: logger.log_video("play", VIDEO / 255), ValueError, "uint8"),
        (lambda: logger.log_video("play", VIDEO), ImportError, "imageio-ffmpeg"),
        (lambda: logger.log_histogram("q", [1]), NotImplementedError, "TensorBoard"),
        (lambda: CSVLogger("run", tmp_path, video_format="avi"), ValueError, "avi"),
        (lambda: get_logger("mlflow", "", ""), NotImplementedError, "mlflow"),
        (lambda: get_logger("csv", "", "", use_ray_service=True), NotImplementedError, "use_ray_service"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_metric_that_is_none_is_left_out_of_the_folder(tmp_path, capsys):
    logger = CSVLogger("run", tmp_path)
    logger.log_metrics({"rate": None, "loss": 1})
    logger.print_log_dir()
    assert capsys.readouterr().out.splitlines() == [str(tmp_path / "run/scalars/loss.csv")]


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = get_logger("tensorboard", str(tmp_path), "run")
    logger.log_hparams({"hidden": (64, 64), "target": None})
    logger.log_metrics({"train/loss": torch.tensor(0.5)}, step=7)
    logger.log_histogram("q", [1.0, 2.0, 3.0], step=1, bins=3)
    logger.close()
    read = events.EventAccumulator(str(tmp_path / "run")).Reload()
    assert [(event.step, event.value) for event in read.Scalars("train/loss")] == [(7, 0.5)]
    assert read.Histograms("q")[0].histogram_value.sum == 6


def test_wandb_gets_a_step_for_each_group(tmp_path, monkeypatch):
    run = install_wandb(monkeypatch)
    logger = get_logger("wandb", str(tmp_path), "run", wandb_kwargs={"project": "p", "offline": True})
    logger.log_hparams({"lr": 0.1})
    logger.log_metrics({"train/loss": torch.tensor(0.5), "train/q": 1}, step=100)
    logger.log_scalar("train/loss", 0.25)
    logger.log_video("eval/play", VIDEO, step=3)
    logger.log_histogram("q", [1, 2], bins=2)
    logger.log_scalar("lr", 1, step=9, override_global_step=True)
    logger.close()
    assert run.options.items() >= {"name": "run", "project": "p", "mode": "offline"}.items()
    assert run.rows == [
        {"train/loss": 0.5, "train/q": 1, "train/step": 100},
        {"train/loss": 0.25, "train/step": 101},
        {"eval/play": (VIDEO.shape, 32, "mp4"), "eval/step": 3},
        {"q": ([1, 2], 2), "step": 0},
        (9, {"lr": 1}),
    ]
    assert run.axes["train/loss"] == "train/step"
    assert run.settings == {"lr": 0.1}
    assert run.finished


def test_no_logger_is_asked_for_by_an_empty_name():
    assert get_logger("", "logs", "run") is get_logger(None, "logs", "run") is None


def test_experiment_names_differ():
    names = {generate_exp_name("DQN", "pong") for _ in range(3)}
    assert len(names) == 3
    assert all(re.fullmatch(r"DQN_pong_[0-9a-f]{8}_\d\d_\d\d_\d\d-\d\d_\d\d_\d\d", name) for name in names)


@pytest.mark.parametrize("video", [VIDEO, VIDEO[:, :, :1] / 255, torch.cat([VIDEO, VIDEO])])
def test_tensorboard_plays_a_video(video, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    images = pytest.importorskip("PIL.Image")
    logger = get_logger("tensorboard", str(tmp_path), "run")
    logger.log_video("play", video, step=3, fps=10)
    logger.close()
    (event,) = events.EventAccumulator(str(tmp_path / "run")).Reload().Images("play")
    with images.open(io.BytesIO(event.encoded_image_string)) as gif:
        assert (event.step, gif.size, gif.n_frames, gif.info["duration"]) == (
            3,
            (21 * len(video), 15),
            3,
            100,
        )
        gif.seek(1)
        assert gif.convert("RGB").getpixel((0, 0)) == (120, 120, 120)
