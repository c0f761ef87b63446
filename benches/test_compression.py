"""Compressed Atari transitions beside TorchRL's ``CompressedListStorage``, which stores each one's stacks."""

import itertools

import pytest
import torchrl.data
from atari import GAMES, compressed_buffer, play, stack

COUNT = 4000


@pytest.mark.parametrize("game", GAMES)
def test_compressed_transitions(race, game):
    ours = compressed_buffer(COUNT)
    ours.extend(stack(list(itertools.islice(play(game), COUNT))))
    # It compresses only the tensors at a row's top level, and has no priorities to draw by here.
    stacks = ours.sample(COUNT).select("pixels", "action", "next").flatten_keys("_")
    peer = torchrl.data.ReplayBuffer(storage=torchrl.data.CompressedListStorage(COUNT))
    peer.extend(stacks)
    assert peer.sample(32)["next_pixels"].shape == ours.sample(32)["next", "pixels"].shape
    contestants = {"rlrs": lambda: ours.sample(32), "torchrl": lambda: peer.sample(32)}
    race(f"32 compressed {game} transitions: 4-stacks, 3 steps, priorities", contestants, {"torchrl": 3})
