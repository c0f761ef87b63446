"""The losses that stand for a release. ``python -m tests.compatibility.stored_losses FILE`` writes them.

Each has a ``state_dict``, the pickled keys, a batch, and what the loss made of that batch.
"""

import gzip
import pickle
import sys

import torch

from tests.objectives.algorithms import FIRST, make_batch, make_loss, nudge, total


def results(loss, batch):
    torch.manual_seed(5)
    outputs = loss(batch)
    total(outputs).backward()
    gradients = torch.cat([each.grad.flatten() for each in loss.parameters() if each.grad is not None])
    return {"outputs": outputs.detach().to_dict(), "gradients": gradients}


def write(file):
    stored = {}
    for name in FIRST:
        loss, batch = make_loss(name).make_value_estimator(gamma=0.9), make_batch(name)
        nudge(value for value in loss.state_dict().values() if value.ndim)
        keys = list(pickle.dumps(loss.tensor_keys))
        stored[name] = {"state": loss.state_dict(), "keys": keys, "batch": batch.to_dict()}
        stored[name]["results"] = results(loss, batch)
    with gzip.open(file, "wb") as opened:
        torch.save(stored, opened, _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    write(sys.argv[1])
