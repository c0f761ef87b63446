"""Rows in any order are valued with their own memory, even where all observations are alike."""

import pytest
import torch
from tensordict import TensorDict

from rlrs.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from rlrs.data.postprocs import MultiStep
from rlrs.envs import BurnInTransform
from rlrs.modules import set_recurrent_mode
from rlrs.objectives import ClipPPOLoss, DQNLoss
from rlrs.objectives.value import GAE

from .plain import actor, advance, close, collected, critic, q_network, unrolled
from .test_learning import nudged, outputs


def cued(network, lengths):
    """Episodes end to end, without ids, that show a cue and then nothing. Stepped on torch's own layers."""
    rows = []
    for length in lengths:
        x, h = 3 * torch.randn(2), torch.zeros(1, 5)
        for t in range(length):
            with torch.no_grad():
                (after,) = advance(network[0].gru, x, [h])[1]
            following = {
                "observation": torch.zeros(2),
                "h": after,
                "reward": [1.0],
                "done": [t == length - 1],
            }
            rows.append(TensorDict(observation=x, h=h, is_init=[t == 0], action=0, next=following))
            x, h = torch.zeros(2), after
    return torch.stack(rows)


def errors(network, batch):
    batch = batch.clone()
    DQNLoss(network, delay_value=False)(batch)
    return batch["td_error"]


def errors_from_stored_states(network, batch):
    def q(rows):
        return network[1].module(network[0].gru(rows["observation"][:, None], rows["h"][None, :, 0])[0][:, 0])

    discount = 0.99 ** batch.get("steps_to_next_obs", torch.ones(batch.shape)).view(-1, 1)
    target = batch["next", "reward"] + discount * q(batch["next"]).amax(-1, True) * ~batch["next", "done"]
    return (q(batch)[:, :1] - target).square()


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("lengths", [[12], [7, 9, 2]])
def test_shuffled_rows_with_equal_observations_keep_their_own_memory(n_step, lengths):
    network = q_network("gru")
    steps = cued(network, lengths)
    steps = MultiStep(0.99, n_step)(steps) if n_step > 1 else steps
    for size in (2, 3, 5, 12, 12, 40):
        batch = steps[torch.randint(len(steps), (size,))]
        close(errors(network, batch), errors_from_stored_states(network, batch))


def test_slices_that_are_flattened_after_a_burn_in_stay_apart():
    network = q_network("gru")
    steps = cued(network, [8, 8, 8]).reshape(3, 8)
    kept = BurnInTransform(nudged(network), 2)(steps)
    close(errors(network, kept.reshape(-1)), errors(network, kept).flatten(0, 1))


@pytest.mark.parametrize("length", [2, 9])
@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_n_step_rows_in_order_are_one_sequence(length, layout):
    network = q_network("gru")
    steps = cued(network, [length] * 2)
    if layout == "flat":
        batch = MultiStep(0.99, 3)(steps)
    else:
        sampler = SliceSampler(slice_len=30, strict_length=False, output_layout="batch_time")
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler, n_step=3, gamma=0.99)
        buffer.extend(steps)
        batch = buffer.sample(60)
    batch["observation"].requires_grad_()
    DQNLoss(network, delay_value=False, reduction="none")(batch)["loss"].flatten()[length - 1].backward()
    assert batch["observation"].grad.view(-1, 2)[:length].any(-1).all()


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_a_call_that_wrote_over_the_stored_states_cuts_no_sequence(mode, flat):
    network = q_network("gru")
    steps = collected(network, batches=2)
    q, next_q = (network[1].module(each) for each in unrolled(nudged(network), steps)[:2])
    target = steps["next", "reward"] + 0.99 * next_q.amax(-1, True) * ~steps["next", "terminated"]
    expected = (q.gather(-1, steps["action"][..., None]) - target).square()
    with torch.no_grad(), set_recurrent_mode(mode):
        network[0](steps)
    close(errors(network, steps.reshape(-1) if flat else steps).flatten(), expected.flatten())


@pytest.mark.parametrize("has_primer", [False, True])
def test_a_critic_that_did_not_act_has_the_estimators_memory_in_any_minibatch(has_primer):
    policy, network = actor("gru"), critic("gru")
    steps = collected(policy, 12)
    if has_primer:
        steps["critic_h"] = steps["next", "critic_h"] = torch.zeros(3, 12, 1, 5)
    steps["expected"] = outputs(network, steps)[0].detach()
    GAE(gamma=0.9, lmbda=0.9, value_network=network)(steps)
    loss = ClipPPOLoss(policy, network, loss_critic_type="l1", reduction="none")
    for batch in (steps, steps.reshape(3, 3, 4), steps.reshape(-1)[torch.randperm(36)]):
        close(loss(batch)["loss_critic"], (batch["expected"] - batch["value_target"]).abs()[..., 0])


def test_flattened_environments_without_ids_or_states_stay_apart():
    network, steps = critic("gru"), collected(None, 10, 2).exclude("collector")
    values = GAE(gamma=0.9, lmbda=0.9, value_network=network)(steps.reshape(-1))["state_value"]
    close(values, outputs(network, steps)[0].flatten(0, 1))


def test_shuffled_rows_without_next_states_are_told_by_their_ids():
    network = q_network("gru")
    steps = collected(network, 10, 2).reshape(-1)
    order = torch.cat([torch.tensor([22, 21]), torch.arange(30).view(3, 10).T.flatten()])
    close(errors(network, steps.exclude(("next", "h"))[order]), errors(network, steps)[order])
