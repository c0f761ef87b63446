"""CrossQ's batch statistics: which rows they count, and in which mode."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlrs.modules import MLP, BatchRenorm1d, ValueOperator
from tests.capture.twins import replayed, snapshot

from .algorithms import ACTION, HIDDEN, OBSERVATION, ROWS, loss_terms, make_batch, make_loss, networks, total


def normalized(training=True):
    """A loss whose actor and critics both normalize."""
    torch.manual_seed(0)
    nets, options = networks(), {"num_features": HIDDEN, "warmup_steps": 2, "momentum": 0.3}
    nets["stochastic"][0].module[0].layers.insert(1, BatchRenorm1d(**options))
    critic = MLP(OBSERVATION + ACTION, 1, num_cells=[HIDDEN], norm_class=BatchRenorm1d, norm_kwargs=options)
    nets["q"] = ValueOperator(critic, ["observation", "action"]).train(training)
    return make_loss("crossq", nets=nets)


def padded(seed):
    batch, real = make_batch("crossq", seed=seed), torch.arange(ROWS).roll(seed) < 4 + seed % 3
    batch["observation"][~real] = batch["next", "observation"][~real] = 30.0
    return batch.set(("collector", "mask"), real)


def test_padded_rows_are_as_if_they_did_not_exist():
    def run(prepare):
        loss, found = normalized(), []
        for seed in range(4):
            outputs = loss(prepare(padded(seed)))
            total(outputs).backward()
            found.append(loss_terms(outputs))
        return found, loss_terms(loss(make_batch("crossq"))), snapshot(loss)

    expected = run(lambda batch: batch[batch["collector", "mask"]].exclude("collector"))
    torch.testing.assert_close(run(lambda batch: batch), expected, atol=1e-4, rtol=1e-4)


def test_a_changing_mask_is_replayed():
    def program(wrap):
        loss = normalized()
        step = wrap(lambda batch: total(loss(batch)).backward())
        for seed in range(8):
            step(padded(seed))
        return snapshot(loss)

    assert replayed(program, at_least=2, atol=1e-4).in_torch == {}


def test_a_mask_that_does_not_fit_a_layers_rows_is_refused():
    loss = normalized()
    regrouped = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Flatten(0, 1), BatchRenorm1d(3))
    loss.actor_network[0].module[0].layers[1] = regrouped
    with pytest.raises(ValueError, match="16 rows, but the batch's mask has 8"):
        loss(padded(0))


def test_agents_may_be_masked_one_by_one():
    loss, rows = make_loss("crossq"), padded(0)
    expected = loss_terms(loss(rows))
    grouped = TensorDict(rows.reshape(4, 2).to_dict(), batch_size=[4])
    torch.testing.assert_close(loss_terms(loss(grouped)), expected)


def test_copies_of_a_critic_in_evaluation_mode_still_normalize():
    found = [loss_terms(normalized(training)(make_batch("crossq"))) for training in (False, True)]
    torch.testing.assert_close(*found)
