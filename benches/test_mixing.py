"""Ensembles and offline-to-online buffers, beside TorchRL."""

import pytest
import torch
from replay_rows import LIBRARIES, filled, state_rows

ROWS = 100_000


@pytest.mark.parametrize(
    ("members", "lines", "options"),
    [(2, 2, {"sample_from_all": True}), (8, 32, {"p": list(range(1, 9)), "num_buffer_sampled": 32})],
    ids=["all", "weighted"],
)
def test_ensemble(race, members, lines, options):
    rows = state_rows(ROWS)
    contestants = {
        name: data.ReplayBufferEnsemble(
            *(filled(name, rows) for _ in range(members)), batch_size=256, **options
        ).sample
        for name, data in LIBRARIES.items()
    }
    race(f"256 state rows in {lines} lines, from an ensemble of {members}", contestants)


def test_offline_to_online(race):
    rows, contestants = state_rows(ROWS), {}
    for name, data in LIBRARIES.items():
        # TorchRL cannot join the rows of a dataset that adds "index" to those of its online buffer.
        offline = data.ReplayBuffer(storage=data.LazyTensorStorage(ROWS))
        offline.extend(rows)
        rb = data.OfflineToOnlineReplayBuffer(offline, online_capacity=ROWS, batch_size=256)
        rb.extend(rows)
        contestants[name] = rb.sample
    race("256 state rows, half offline and half online", contestants)


def test_priorities_through_an_ensemble(race):
    rows, errors = state_rows(ROWS), torch.rand(2, 128)
    sampler = lambda data: data.PrioritizedSampler(ROWS, 0.7, 0.5)  # noqa: E731
    ours, theirs = (
        data.ReplayBufferEnsemble(*(filled(name, rows, sampler=sampler) for _ in "ab"), sample_from_all=True)
        for name, data in LIBRARIES.items()
    )

    def routed():
        ours.update_tensordict_priority(ours.sample(256).set("td_error", errors))

    def by_hand():
        for number, slots in enumerate(theirs.sample(256)["index", "index"]):
            theirs[number].update_priority(slots, errors[number])

    race(
        "256 state rows from 2 prioritized members, and their priorities",
        {"rlrs": routed, "torchrl": by_hand},
    )
