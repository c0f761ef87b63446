"""A queue between two processes beside ``multiprocessing.Queue``, and consuming draws beside TorchRL."""

import contextlib
import multiprocessing

import pytest
from replay_rows import BATCH, LIBRARIES, as_arrays, state_rows

import rlrs.data

FORK = multiprocessing.get_context("fork")
ROWS, BATCHES, DEPTH = 64, 1000, 128


@contextlib.contextmanager
def transfers(put, get):
    """Gives a function that has a writer process send ``BATCHES`` batches, and receives them."""

    def write():
        while theirs.recv():
            for _ in range(BATCHES):
                put()

    def transfer():
        ours.send(True)
        for _ in range(BATCHES):
            get()

    ours, theirs = FORK.Pipe()
    writer = FORK.Process(target=write, daemon=True)
    writer.start()
    try:
        yield transfer
    finally:
        writer.kill()
        writer.join()


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_one_writer_and_one_reader(race, output):
    rows = state_rows(ROWS) if output == "torch" else as_arrays(state_rows(ROWS))
    storage, sampler = rlrs.data.LazyTensorStorage(DEPTH * ROWS), rlrs.data.QueueSampler()
    rb = rlrs.data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=ROWS, output=output)
    peer = FORK.Queue(DEPTH)
    # A tensor that has been sent is in shared memory, and would be sent again without its bytes.
    send = (lambda: peer.put(rows.clone())) if output == "torch" else (lambda: peer.put(rows))
    with (
        transfers(lambda: rb.extend(rows), lambda: rb.sample(wait=True)) as ours,
        transfers(send, peer.get) as theirs,
    ):
        kind = "TensorDicts" if output == "torch" else "NumPy arrays"
        contestants = {"rlrs": ours, "multiprocessing.Queue": theirs}
        label = f"a batch of {ROWS} state rows from one process to another, as {kind}"
        race(label, contestants, {"multiprocessing.Queue": 10}, per=BATCHES, rounds=3)


def test_consuming_the_last_rows_of_a_large_table(race):
    count, fresh = 1_000_000, state_rows(BATCH)

    def contestant(data):
        rb = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(count), consume_after_n_samples=1)
        rb.extend(state_rows(count))
        rb.sample(count - 1000)
        return lambda: (rb.sample(BATCH), rb.extend(fresh))

    contestants = {name: contestant(data) for name, data in LIBRARIES.items()}
    race(f"consume {BATCH} of the last 1,000 rows of a million, and write as many", contestants)
