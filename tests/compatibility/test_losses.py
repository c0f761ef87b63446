"""The losses load what the first release saved, and then give its numbers."""

import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from tests.compatibility.stored_losses import results
from tests.objectives.algorithms import ROWS, make_loss

FILE = Path(__file__).with_name("format-1") / "losses.gz"
STORED = torch.load(io.BytesIO(gzip.decompress(FILE.read_bytes())))


@pytest.mark.filterwarnings("ignore:.*target networks and no updater")
@pytest.mark.parametrize("name", STORED)
def test_a_stored_loss_gives_the_same_numbers(name):
    loss, stored = make_loss(name), STORED[name]
    loss.load_state_dict(stored["state"])
    assert list(loss.state_dict()) == list(stored["state"])
    assert vars(pickle.loads(bytes(stored["keys"]))) == vars(loss.tensor_keys)
    torch.testing.assert_close(results(loss, TensorDict(stored["batch"], [ROWS])), stored["results"])
