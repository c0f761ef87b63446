"""examples/grpo_async.py, on the real model and with a real generating process."""

import importlib
import multiprocessing
from pathlib import Path

import pytest
import torch


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield importlib.import_module("grpo_async")
    torch.set_num_threads(threads)


def generator():
    (process,) = (child for child in multiprocessing.active_children() if child.name == "generator")
    return process


def test_each_group_comes_once_whole_and_fresh_and_the_generator_ends_by_itself(example):
    settings = example.Settings(steps=6, prompts=2, group=3, tokens=2, max_staleness=1)
    groups = []
    for step, _, batch in example.learn(settings):
        process = generator()
        numbers, prompts = batch["group"].reshape(2, 3), batch["tokens"].reshape(2, 3, -1)
        assert (numbers == numbers[:, :1]).all()
        assert (prompts == prompts[:, :1]).all()
        groups += numbers[:, 0].tolist()
        assert set((step - 1 - batch["policy_version"]).tolist()) <= {0, 1}
    assert len(groups) == len(set(groups)) == 12
    assert process.exitcode == 0


def test_a_generator_that_is_killed_gives_an_error(example, monkeypatch):
    fork = multiprocessing.get_context("fork")  # It saves importing everything again.
    monkeypatch.setattr(example.mp, "get_context", lambda _: fork)
    updates = example.learn(example.Settings(prompts=1, group=2, tokens=2))
    next(updates)
    generator().kill()
    with pytest.raises(RuntimeError, match="generator has died, with exit code -9"):
        list(updates)
