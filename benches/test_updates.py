"""Writing latents back, and keeping the best rows, beside TorchRL."""

import itertools

import pytest
import torch
from replay_rows import LIBRARIES, state_rows
from tensordict import TensorDict

ROWS, BATCH = 20_000, 1024


@pytest.mark.parametrize("place", ["memory", "a directory"])
def test_latents(race, place, tmp_path):
    pixels = torch.randint(256, (ROWS, 64, 64, 3), dtype=torch.uint8)
    rows, patch = (
        TensorDict(pixels=pixels, latent=torch.zeros(ROWS, 512), batch_size=[ROWS]),
        {"latent": torch.rand(BATCH, 512)},
    )

    def contestant(name, data):
        storage = (
            data.LazyTensorStorage(ROWS)
            if place == "memory"
            else data.LazyMemmapStorage(ROWS, scratch_dir=tmp_path / name)
        )
        rb = data.TensorDictReplayBuffer(
            storage=storage, writer=data.TensorDictRoundRobinWriter(track_generations=True)
        )
        rb.extend(rows.copy())
        drawn = itertools.cycle(
            [rb.sample(BATCH).select("index", "index_generation").to_dict() for _ in range(31)]
        )

        def update():
            batch = next(drawn)
            return rb.update_if_present(
                index=batch["index"], generation=batch["index_generation"], patch=patch
            )

        assert update().updated_count == BATCH
        return update

    calls = {name: contestant(name, data) for name, data in LIBRARIES.items()}
    race(
        f"update_if_present, float32 [512] in 1,024 rows with pixels, in {place}",
        calls,
        {"torchrl": 3} if place == "memory" else {},
    )


def test_best_rows(race):
    def contestant(data):
        rb = data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(100_000), writer=data.TensorDictMaxValueWriter()
        )
        rb.extend(state_rows(100_000))
        rows = state_rows(256)

        def write():
            rows["next", "reward"].add_(0.01)
            return rb.extend(rows.copy())

        return write

    race(
        "keeping the best 100,000 state rows, 256 at a time",
        {name: contestant(data) for name, data in LIBRARIES.items()},
        {},
    )
