"""What the first release pickled whole loads, and does what it did there."""

import gzip
import io
from pathlib import Path

import pytest
import torch

from tests.compatibility.stored_objects import result

FILE = Path(__file__).with_name("format-1") / "objects.gz"
STORED = torch.load(io.BytesIO(gzip.decompress(FILE.read_bytes())))


@pytest.mark.filterwarnings("ignore:.*target networks and no updater")
@pytest.mark.parametrize("name", STORED)
def test_a_pickled_object_does_what_it_did(name):
    kind, pickled, expected = STORED[name]
    torch.testing.assert_close(result(kind, pickled), expected)
