"""The examples of fine-tuning and of a world model."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from rlrs.data import TensorDictReplayBuffer
from tests.data.replay.rows import FORK


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_iql_is_fine_tuned_on_batches_that_are_half_offline(example, tmp_path, monkeypatch, capsys):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    script = example("offline_to_online")
    rb = script.main(script.Settings(steps=10, frames=50, recorded_episodes=1, scored_episodes=1))
    before, after = re.findall(r"mean return (-?\d+) after", capsys.readouterr().out)
    assert before != after
    batch = rb.sample()
    assert batch["index", "buffer_ids"].tolist() == [0] * 64 + [1] * 64
    # Both halves are in the same units: the rewards are Pendulum's, a tenth, for torques of twice the action.
    cos, sin, speed = batch["observation"].unbind(-1)
    cost = torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * (2 * batch["action"][:, 0]) ** 2
    assert torch.allclose(batch["next", "reward"][:, 0], -0.1 * cost, atol=1e-4)


def frames_of(steps, episode_len):
    """How many steps the actor had taken before each."""
    return steps["collector", "traj_ids"] * episode_len + steps["step_count"][..., 0]


def test_a_world_model_learns_and_its_latents_reach_only_their_own_rows(example, monkeypatch):
    script = example("world_model")
    settings = script.Settings(updates=150, slices=16, capacity=400, episode_len=20, learning_rate=1e-2)
    rb, sent, stale, forward = script.make_buffer(settings), {}, [], script.WorldModel.forward

    def watched(model, batch):
        loss, latents = forward(model, batch)
        frames = frames_of(batch, settings.episode_len)
        assert (frames.diff() == 1).all()
        assert torch.equal(latents[:, 0], batch["latent"][:, 0])
        for frame, latent in zip(
            frames[:, 1:].flatten().tolist(), latents[:, 1:].flatten(0, 1).tolist(), strict=True
        ):
            sent.setdefault(frame, set()).add(tuple(latent))
        return loss, latents

    def counted(**arguments):
        stale.append((result := TensorDictReplayBuffer.update_if_present(rb, **arguments)).stale_count)
        return result

    monkeypatch.setattr(script.WorldModel, "forward", watched)
    monkeypatch.setattr(rb, "update_if_present", counted)
    losses = script.train(rb, settings, FORK)
    assert sum(losses[-20:]) < 0.5 * sum(losses[:20])
    assert rb.write_count > 4 * settings.capacity
    assert sum(stale) > 0

    rows = rb[:]
    frames = frames_of(rows, settings.episode_len)
    # An old step that was written back would be in the right slot, but a lap behind.
    assert torch.equal(frames % settings.capacity, rows["index"])
    assert frames.min() >= rb.write_count - settings.capacity
    for frame, latent in zip(frames.tolist(), rows["latent"].tolist(), strict=True):
        assert tuple(latent) in sent.get(frame, {(0.0,) * settings.latent_size})
    assert not rows["latent"][rows["is_init"][:, 0]].any()
    assert rows["latent"].any(-1).float().mean() > 0.5
