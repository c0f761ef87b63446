"""Timers, the logger and the compile helper."""

import logging
import types

import pytest
import torch

from rlrs import _utils
from rlrs._utils import compile_with_warmup, get_available_device, logger, timeit


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when the test moves it."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(_utils, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(timeit, "_REG", {})
    monkeypatch.setattr(timeit, "_printevery_calls", 0)
    return clock


def test_timers_of_one_name_share_their_mean_and_total(clock):
    for seconds in (1, 3):
        with timeit("step"):
            clock.now += seconds
    timeit.mark_start("step")
    clock.now += 5
    timeit.mark_end("step")
    assert timeit.todict() == {"step": 3}
    assert timeit.todict(percall=False, prefix="time") == {"time/step": 9}
    assert timeit.print("run") == "run -- step took 3000.0000 ms a call, 9.0000 s in all"
    timeit.erase()
    assert timeit.todict() == {"step": 0}
    with pytest.raises(KeyError, match="mark_start"):
        timeit.mark_end("step")


def test_a_recursive_function_has_a_clock_for_each_call(clock):
    @timeit("descend")
    def descend(depth):
        clock.now += 1
        return depth and descend(depth - 1)

    descend(2)
    assert timeit.todict(percall=False) == {"descend": 3 + 2 + 1}


def test_a_started_timer_records_nothing(clock):
    timer = timeit("run").start()
    clock.now += 2
    assert timer.elapsed() == 2
    assert timeit.todict() == {}


def test_printevery_prints_as_often_as_asked(clock, caplog):
    for _ in range(12):
        with timeit("step"):
            clock.now += 1
        timeit.printevery(3, 12, erase=True)
    assert [record.message.split(", ")[1] for record in caplog.records] == [
        f"{total}.0000 s in all" for total in (1, 4, 4)
    ]


def test_the_logger_prints_unless_the_application_has_its_own_handlers(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logger.info("news")
    logger.warning("trouble")
    logging.root.handlers.append(logging.NullHandler())
    logger.info("theirs")
    out, err = capsys.readouterr()
    assert out.endswith("[rlrs][INFO] news\n")
    assert err.endswith("[rlrs][WARNING] trouble\n")


def test_a_bad_message_is_reported_and_does_not_raise(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logger.info("reward", 1)
    assert "not all arguments converted" in capsys.readouterr().err


def test_the_available_device_is_torchrls():
    theirs = pytest.importorskip("torchrl._utils")
    assert get_available_device() == theirs.get_available_device()
    assert get_available_device(return_str=True) == theirs.get_available_device(return_str=True)


@pytest.mark.parametrize("warmup", [0, 2])
def test_compiling_starts_after_the_warmup(warmup):
    @compile_with_warmup(warmup=warmup, backend="eager")
    def shifted(x):
        return x + torch.compiler.is_compiling()

    assert [shifted(torch.zeros(())).item() for _ in range(warmup + 2)] == [0] * warmup + [1, 1]
    assert shifted.__name__ == "shifted"


def test_seeds_follow_each_other_as_torchrls_do():
    theirs = pytest.importorskip("torchrl._utils").seed_generator
    assert [_utils.seed_generator(seed) for seed in (0, 7, 2**40)] == [theirs(seed) for seed in (0, 7, 2**40)]
