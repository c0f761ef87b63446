import errno
import gc
import json
import random
import resource
import signal
import stat
import time
import warnings

import numpy as np
import pytest
import torch

import rlrs
from rlrs.cli._tables import inspect, verify
from rlrs.data import (
    DamagedTableError,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    RateLimiter,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.data.replay.campaign import write
from tests.data.replay.damage import BOOT, flip_and_look, lose_power, patch, small_table
from tests.data.replay.kinds import KINDS
from tests.data.replay.rows import Child, buffer, episode, in_child, numbered, prioritized
from tests.data.replay.strikes import COUNTERS


def on_disk(path, capacity=10, **kwargs):
    storage = LazyMemmapStorage(capacity, scratch_dir=path)
    return TensorDictPrioritizedReplayBuffer(alpha=0.5, beta=0.3, storage=storage, **kwargs)


def test_open_gives_the_same_buffer_after_its_writer_is_killed(tmp_path):
    def create():
        rb = on_disk(
            tmp_path, batch_size=4, priority_key=("next", "error"), rate_limiter=RateLimiter(8, 2, 100)
        )
        rb.extend(numbered(0, 3), priority=[1.0, 2.0, 3.0])

    in_child(create)
    rb = rlrs.open(tmp_path)
    assert (type(rb), rb.batch_size, rb.priority_key) == (
        TensorDictPrioritizedReplayBuffer,
        4,
        ("next", "error"),
    )
    assert (rb.sampler.alpha, rb.sampler.beta, rb.sampler.priorities.tolist()) == (0.5, 0.3, [1, 2, 3])
    assert (rb.add(numbered(3, 4)[0]), len(rlrs.open(tmp_path, batch_size=7).sample())) == (3, 7)


def test_open_restores_episode_settings_before_the_first_write(tmp_path):
    options = {"n_step": 2, "gamma": 0.5, "store_once": ["obs"], "frame_stack": {"obs": 3}}
    storage = LazyMemmapStorage(10, scratch_dir=tmp_path)
    rb = TensorDictReplayBuffer(
        storage=storage, sampler=SliceSampler(slice_len=2, traj_key="name"), **options
    )
    in_child(lambda: len(rlrs.open(tmp_path).extend(episode(1, 0, 2, 2))))
    for batch in (rb.sample(2), rlrs.open(tmp_path).sample(2)):
        assert (batch["next", "reward"].flatten().tolist(), batch["obs"].shape) == ([1.5, 1], (2, 3, 1))


def test_files_are_private(tmp_path):
    on_disk(tmp_path / "table").dumps(tmp_path / "saved")
    for path in [tmp_path / "table", tmp_path / "saved", *tmp_path.glob("*/*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_a_directory_that_holds_a_table_is_replaced_only_on_request_and_when_closed(tmp_path):
    rb = on_disk(tmp_path)
    rb.extend(numbered(0, 3))
    with pytest.raises(FileExistsError, match=r"rlrs\.open"):
        LazyMemmapStorage(10, scratch_dir=tmp_path)
    holder = Child(signal.pause)
    del rb
    with pytest.raises(RuntimeError, match="while it is open"):
        LazyMemmapStorage(10, scratch_dir=tmp_path, existsok=True)
    holder.kill()
    assert len(LazyMemmapStorage(10, scratch_dir=tmp_path, existsok=True)) == 0


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:5000], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"PK\x03\x04" + data[4:], "not an rlrs table"),
        (lambda data: data[:8] + b"\x03" + data[9:], "format version 3.*Upgrade"),
        (lambda data: data.replace(b'"int64"', b'"int32"'), "description"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, damage, words, capsys):
    in_child(lambda: len(on_disk(tmp_path).extend(numbered(0, 3))))
    file = tmp_path / "table.rlrs"
    file.write_bytes(damage(file.read_bytes()))
    for attempt in (rlrs.open, prioritized().loads):
        with pytest.raises(DamagedTableError, match=words):
            attempt(tmp_path)
    assert (verify(tmp_path), inspect(tmp_path)) == (1, 1)
    assert capsys.readouterr().err.count("\n") == 2


def test_a_missing_table_is_not_found(tmp_path):
    with pytest.raises(FileNotFoundError):
        rlrs.open(tmp_path)


def test_a_file_that_cannot_grow_refuses_the_write_and_keeps_its_rows(tmp_path):
    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
        fixed = ReplayBuffer(storage=LazyMemmapStorage(1000, scratch_dir=tmp_path / "fixed"))
        ragged = ReplayBuffer(storage=ListStorage(1000, scratch_dir=tmp_path / "ragged"))
        ragged.add(b"kept")
        for rb in (fixed, ragged):
            with pytest.raises(OSError, match="nothing was written"):
                rb.extend(torch.zeros(100, 10_000))
            rb.add(torch.zeros(2))
        return len(fixed), ragged[0], len(ragged)

    assert in_child(fill) == (1, b"kept", 2)


def test_a_table_larger_than_the_disk_is_refused(tmp_path):
    rb = ReplayBuffer(storage=LazyMemmapStorage(2**30, scratch_dir=tmp_path))
    with pytest.raises(OSError, match="No space left") as raised:
        rb.add(torch.zeros(10_000))
    assert raised.value.errno == errno.ENOSPC
    assert (tmp_path / "table.rlrs").stat().st_size < 1 << 20


def test_inspect_and_verify(tmp_path, capsys):
    rb = on_disk(tmp_path)
    rb.extend(numbered(0, 3, **{"\x1b[2J": torch.zeros(3)}), priority=[1.0, 2.0, 4.0])
    assert (inspect(tmp_path), verify(tmp_path)) == (0, 0)
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ["3 of 10", "('next', 'y'): float32 [3]", "1 to 4", "3 whole rows"]
    )
    assert "\x1b" not in printed
    inspect(tmp_path, json=True)
    assert json.loads(capsys.readouterr().out)["live_writers"] == 1
    rb.storage.view("x")[1] = 99
    assert verify(tmp_path) == 1
    assert "slot 1 fails its checksum" in capsys.readouterr().out


def test_the_first_open_after_a_reboot_drops_and_reports_torn_rows(tmp_path):
    rb = on_disk(tmp_path)
    rb.extend(numbered(0, 5), priority=2.0)
    rb.flush()
    rb.storage.view("x")[1] = 99
    del rb
    gc.collect()
    patch(tmp_path, BOOT, b"\0" * 8)
    patch(tmp_path, 128, b"\0" * 8)
    with pytest.warns(UserWarning, match="1 rows"):
        rb = rlrs.open(tmp_path)
    assert (len(rb), rb["x"].tolist(), rb.add(numbered(5, 6)[0])) == (4, [0, 2, 3, 4], 5)
    assert set(rb.sample(200)["x"].tolist()) == {0, 2, 3, 4, 5}
    with pytest.raises(IndexError, match="Slot 1"):
        rb[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 6))])
def test_flushed_rows_survive_a_power_loss(kind, seed, tmp_path):
    lose_power(KINDS[kind], tmp_path / "table", random.Random(seed))
    assert verify(tmp_path / "table") == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_byte_is_reported_or_harmless(kind, tmp_path):
    table, chance = small_table(KINDS[kind], tmp_path), random.Random(0)
    outcomes = {flip_and_look(table, offset, chance) for offset in chance.sample(table.offsets, 250)}
    assert outcomes == {"reported", "harmless"}


@pytest.mark.parametrize("capacity", [12, 24, 300])
def test_a_mass_beyond_the_last_row_is_reported(capacity, tmp_path):
    storage = LazyMemmapStorage(capacity, scratch_dir=tmp_path)
    rb = TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=storage)
    rb.extend(numbered(0, 1), priority=77.0)
    assert json.loads(storage._table.verify())["faults"] == []
    # The tree's top block comes last. It starts a line of sixteen sums with the row's mass, as its maxima do.
    lines = np.fromfile(tmp_path / "table.rlrs", np.float32).reshape(-1, 16)
    top = np.flatnonzero(lines[:, 0] == 77)[-1 if capacity <= 16 else -2]
    patch(tmp_path, 64 * top + 60, np.float32(1e20).tobytes())
    assert json.loads(storage._table.verify())["faults"] == [
        "the priority tree does not match the rows' priorities"
    ]


@pytest.fixture(params=["dumps", "state_dict"])
def transfer(request, tmp_path):
    def through_directory(source, target):
        source.dumps(tmp_path / "saved")
        target.loads(tmp_path / "saved")
        return target

    def through_torch(source, target):
        torch.save(source.state_dict(), tmp_path / "saved.pt")
        target.load_state_dict(torch.load(tmp_path / "saved.pt"))
        return target

    return through_directory if request.param == "dumps" else through_torch


@pytest.mark.parametrize("written", [0, 7, 27])
def test_a_checkpoint_restores_rows_cursor_and_priorities(transfer, written):
    source, target = prioritized(alpha=0.5, beta=0.25), prioritized()
    source.extend(numbered(0, written), priority=torch.arange(written) + 1)
    target.extend(numbered(50, 54))
    transfer(source, target)
    for rb in (source, target):
        rb.extend(numbered(100, 102))
    assert (target.write_count, target.sampler.alpha, target.sampler.beta) == (written + 2, 0.5, 0.25)
    assert (target[:] == source[:]).all()
    assert torch.equal(target.sampler.priorities, source.sampler.priorities)


def test_a_checkpoint_restores_the_epoch_and_the_generator(transfer):
    def make(seed):
        return buffer(
            sampler=SamplerWithoutReplacement(), batch_size=4, generator=torch.Generator().manual_seed(seed)
        )

    source = make(0)
    source.extend(numbered(0, 10))
    source.sample()
    target = transfer(source, make(1))
    assert [target.sample()["x"].tolist() for _ in range(5)] == [
        source.sample()["x"].tolist() for _ in range(5)
    ]


def test_a_checkpoint_loads_into_a_larger_table(transfer):
    source = buffer(4)
    source.extend(numbered(0, 6))
    assert transfer(source, buffer(9))["x"].tolist() == [2, 3, 4, 5]


def test_a_checkpoint_that_does_not_fit_changes_nothing(transfer):
    source, target = buffer(), buffer()
    source.extend(numbered(0, 8, z=torch.zeros(8)))
    target.extend(numbered(0, 2))
    for other, words in [(target, '"z"'), (buffer(3), "only 3"), (ReplayBuffer(), "fixed rows")]:
        with pytest.raises(ValueError, match=words):
            transfer(source, other)
    assert target["x"].tolist() == [0, 1]


def test_a_damaged_checkpoint_changes_nothing(tmp_path):
    source, target = buffer(), buffer()
    source.extend(numbered(0x4142434445, 0x4142434448))
    source.dumps(tmp_path)
    patch(tmp_path, (tmp_path / "table.rlrs").read_bytes().index(b"GDCBA"), b"?")
    target.extend(numbered(0, 2))
    with pytest.raises(DamagedTableError, match="slot 2"):
        target.loads(tmp_path)
    assert target["x"].tolist() == [0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_dumps_works_beside_a_writer_and_loads_refuses(kind, tmp_path):
    kind = KINDS[kind]
    rb, counters = kind.make(500, None), np.zeros(COUNTERS, np.int64)
    writer = Child(write, kind, rb, counters, 0)
    try:
        rb.wait_until_sampleable(400)
        sizes = []
        for _ in range(8):
            rb.dumps(tmp_path)
            restored = kind.make(500, None)
            restored.loads(tmp_path)
            kind.check(restored[:])
            sizes.append(len(restored))
        assert min(sizes) > 400
        with pytest.raises(RuntimeError, match="another process"):
            rb.loads(tmp_path)
    finally:
        writer.kill()
    rb.loads(tmp_path)
    assert len(rb) == sizes[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["table.rlrs"]


def test_dumps_into_the_tables_own_directory_only_flushes(tmp_path):
    rb = on_disk(tmp_path)
    rb.extend(numbered(0, 3))
    rb.dumps(tmp_path)
    rb.extend(numbered(3, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert in_child(lambda: len(rlrs.open(tmp_path))) == 4
    with pytest.raises(RuntimeError, match="while it is open"):
        ReplayBuffer(storage=LazyTensorStorage(3)).dumps(tmp_path)


@pytest.mark.parametrize("capacity", [20_000, 5_000_000])
@pytest.mark.parametrize("kind", ["fixed", "trajectories"])
def test_a_checkpoint_beside_a_faster_writer_has_a_row_from_each_slot(kind, capacity, tmp_path):
    kind = KINDS[kind]
    rb, rows = kind.make(capacity, None), kind.rows(np.arange(46 if capacity > 20_000 else 920))
    rb.extend(kind.rows(np.arange(23 * 880)))

    def write_on():
        while True:
            rb.extend(rows)
            time.sleep(0.001 * (capacity > 20_000))

    writer = Child(write_on)
    try:
        rb.dumps(tmp_path)
    finally:
        writer.kill()
    restored = kind.make(capacity, None)
    restored.loads(tmp_path)
    assert len(restored) >= 19_000
    assert capacity == 20_000 or restored[0]["id"] == 0
    kind.check(restored[:])
    for _ in range(50):
        kind.check(kind.sample(restored)[0])


def test_a_wrapped_checkpoint_fills_a_larger_table_from_its_start(transfer):
    source = buffer(10)
    source.extend(numbered(0, 25))
    assert transfer(source, buffer(100)).storage.view("x").tolist() == list(range(15, 25))


def test_a_handle_state_that_does_not_fit_changes_nothing():
    source, target = prioritized(beta=0.5), prioritized(transform=torch.nn.Linear(2, 2))
    source.append_transform(torch.nn.Linear(3, 3))
    target.extend(numbered(0, 7))
    with pytest.raises(RuntimeError, match="size mismatch"):
        target.load_state_dict(source.state_dict())
    assert (len(target), target.sampler.beta) == (7, 1.0)


def test_an_early_open_does_not_describe_the_table(tmp_path):
    storage = LazyMemmapStorage(4, scratch_dir=tmp_path)
    rlrs.open(tmp_path)
    TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage)
    assert type(rlrs.open(tmp_path)) is TensorDictPrioritizedReplayBuffer


def test_forked_children_that_open_a_table_draw_different_batches(tmp_path):
    on_disk(tmp_path, 1000).extend(numbered(0, 1000))
    first, second = (in_child(lambda: rlrs.open(tmp_path).sample(16)["x"].tolist()) for _ in range(2))
    assert first != second


def test_under_the_alias_only_a_storage_in_a_directory_has_a_scratch_dir(tmp_path, monkeypatch):
    """Programs written for TorchRL remove the directory of any storage that has the attribute."""
    in_memory, on_disk = LazyTensorStorage(4), LazyMemmapStorage(4, scratch_dir=tmp_path)
    assert in_memory.scratch_dir is None
    monkeypatch.syspath_prepend(rlrs._torchrl.FOLDER)
    assert not hasattr(in_memory, "scratch_dir")
    assert on_disk.scratch_dir == tmp_path
    assert repr(in_memory) == "LazyTensorStorage(max_size=4, len=0)"
