"""Groups, and draws by staleness, from 100,000 token rows, with a write between draws, beside TorchRL."""

import itertools

import pytest
import torch
from replay_rows import LIBRARIES, filled
from tensordict import TensorDict

ROWS, GROUP, TOKENS = 100_000, 8, 128


def token_rows(count):
    fields = {
        "query": torch.arange(count) // GROUP,
        "policy_version": torch.zeros(count, dtype=torch.int64),
        "tokens": torch.randint(50_000, (count, TOKENS)),
        "log_probs": -torch.rand(count, TOKENS),
        ("next", "reward"): torch.rand(count, 1),
    }
    return TensorDict(fields, [count])


def contestants(rows, sampler, before_write):
    """``before_write(rb, group, turn)`` gives the group that is about to be written its key."""

    def contestant(library):
        rb, group, turns = filled(library, rows, sampler=sampler), token_rows(GROUP), itertools.count()

        def write_and_draw():
            before_write(rb, group, next(turns))
            rb.extend(group.copy())
            return rb.sample()

        assert write_and_draw()["tokens"].shape == (32 * GROUP, TOKENS)
        return write_and_draw

    return {library: contestant(library) for library in LIBRARIES}


@pytest.mark.parametrize("strategy", ["random", "recency", "reward", "variance"])
def test_groups(race, strategy):
    sampler = lambda data: data.PromptGroupSampler(num_groups=32, strategy=strategy)  # noqa: E731
    calls = contestants(token_rows(ROWS), sampler, lambda rb, group, turn: group["query"].fill_(ROWS + turn))
    race(f"a write, and 32 groups of 8 from 100,000 token rows, by {strategy}", calls, {"torchrl": 20})


def test_one_huge_group(race):
    rows = token_rows(ROWS)
    rows["query"].zero_()
    sampler = lambda data: data.PromptGroupSampler(num_groups=1, strategy="variance")  # noqa: E731
    calls = contestants(rows, sampler, lambda rb, group, turn: None)
    race("a write, and the 256 most varied of one group of 100,000 token rows", calls, {"torchrl": 20})


@pytest.mark.parametrize("versions", [100, 10_000])
def test_staleness(race, versions):
    rows = token_rows(ROWS)
    rows["policy_version"] = torch.arange(ROWS) * versions // ROWS

    def advance(rb, group, turn):
        rb.sampler.consumer_version = versions + turn
        group["policy_version"].fill_(versions + turn * GROUP * versions // ROWS)

    calls = contestants(rows, lambda data: data.StalenessAwareSampler(), advance)
    race(
        f"a write, and 256 by staleness from 100,000 token rows of {versions:,} versions",
        calls,
        {"torchrl": 20},
    )
