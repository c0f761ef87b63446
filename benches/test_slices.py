"""Slices that span, that cross resets, and that are drawn from rows written without links, beside TorchRL."""

import torch
from replay_rows import LIBRARIES, filled, state_rows

COUNT, LENGTH = 200_000, 500


def episodes():
    rows = state_rows(COUNT)
    rows["episode"] = torch.arange(COUNT) // LENGTH
    rows["next", "done"] = (torch.arange(COUNT) % LENGTH == LENGTH - 1)[:, None]
    return rows


def test_slices_with_a_span(race):
    sampler = lambda data: data.SliceSampler(slice_len=32, span=True, output_layout="batch_time")  # noqa: E731
    contestants = {name: filled(name, episodes(), sampler=sampler).sample for name in LIBRARIES}
    race("8 slices of 32 steps, span=True", contestants, {"torchrl": 1})


def test_slices_across_episodes(race):
    rows, options = episodes(), {"slice_len": 64, "output_layout": "batch_time"}
    ours = filled("rlrs", rows, sampler=lambda data: data.SliceSampler(across_episodes=True, **options))
    # TorchRL crosses resets where it is told that all the rows are one trajectory.
    rows["stream"] = torch.zeros(COUNT, dtype=torch.int64)
    theirs = filled("torchrl", rows, sampler=lambda data: data.SliceSampler(traj_key="stream", **options))
    contestants = {"rlrs": lambda: ours.sample(1024), "torchrl": lambda: theirs.sample(1024)}
    race("16 slices of 64 steps across episodes", contestants, {"torchrl": 1})


def test_slices_of_rows_that_were_written_without_links(race):
    rows, buffers = episodes(), {}
    for name, data in LIBRARIES.items():
        buffers[name] = filled(name, rows)
        buffers[name].set_sampler(data.SliceSampler(slice_len=32, traj_key="episode"))
    contestants = {name: rb.sample for name, rb in buffers.items()}
    race("8 slices of 32 steps, rows written without links", contestants, {"torchrl": 1})


def test_slice_priorities(race):
    sampler = lambda data: data.PrioritizedSliceSampler(COUNT, 0.9, 0.6, slice_len=80)  # noqa: E731
    ours, theirs = (filled(name, episodes(), sampler=sampler, batch_size=None) for name in LIBRARIES)
    batch, error = ours.sample(64 * 80), torch.rand(64, 40)

    def by_hand():
        theirs.update_priority(batch["index"][::80], 0.9 * error.amax(1) + 0.1 * error.mean(1))

    contestants = {"rlrs": lambda: ours.update_slice_priority(batch, error), "torchrl": by_hand}
    race("priorities of 64 slices, from their last 40 steps", contestants, {"torchrl": 1})
