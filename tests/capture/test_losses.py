"""Captured updates of every loss, and of a researcher's own, against eager ones with the same noise."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlrs.modules import MLP, BatchRenorm1d, TanhNormal, ValueOperator
from rlrs.objectives import HardUpdate, SoftUpdate, ValueEstimators
from rlrs.objectives.value import GAE
from tests.capture.twins import CALLS, data, replayed, snapshot
from tests.objectives.algorithms import (
    ACTION,
    ALL,
    FIRST,
    OBSERVATION,
    ON_POLICY,
    WITH_TARGETS,
    make_batch,
    make_loss,
    networks,
    total,
)


def updates(name, count, trunk="separate", hard=False, shape=(8,), estimator=None, nets=dict, **options):
    def program(wrap):
        loss = make_loss(name, nets=networks(trunk, TanhNormal) | nets(), **options)
        if estimator is not None:
            loss.make_value_estimator(estimator)
        optimizer, updater = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5), None
        if name in WITH_TARGETS:
            updater = (
                HardUpdate(loss, value_network_update_interval=7) if hard else SoftUpdate(loss, tau=0.05)
            )

        @wrap
        def update(batch):
            terms = loss(batch)
            optimizer.zero_grad()
            total(terms).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimizer.step()
            if updater is not None:
                updater.step()
            return terms.detach()

        for i in range(count):
            batch = make_batch(name, shape, seed=i)
            if i % 2 and name not in ON_POLICY:
                batch["priority_weight"], batch["steps_to_next_obs"] = (
                    torch.rand(shape),
                    torch.randint(1, 4, (*shape, 1)),
                )
            yield update(batch).to_dict(), batch.to_dict(), updater and updater.state_dict()
        yield snapshot(loss)

    return program


@pytest.mark.parametrize("name", FIRST)
def test_a_hundred_updates_match_and_leave_nothing_to_torch(name):
    assert replayed(updates(name, 100), at_least=80).in_torch == {}


@pytest.mark.parametrize("name", [name for name in ALL if name not in FIRST])
def test_the_other_losses_leave_nothing_to_torch(name):
    options = {"skip_done_states": True} if name == "discrete_sac" else {}
    assert replayed(updates(name, 14, **options), at_least=4).in_torch == {}


def test_crossq_is_replayed_with_its_statistics_and_its_change_of_mode():
    def critic():
        norm = {"norm_class": BatchRenorm1d, "norm_kwargs": {"num_features": 6, "warmup_steps": 10}}
        # Normalization takes a bias's gradient away, and Adam would make steps of its rounding errors.
        network = MLP(OBSERVATION + ACTION, 1, num_cells=[6], layer_kwargs={"bias": False}, **norm)
        return {"q": ValueOperator(network, ["observation", "action"])}

    assert replayed(updates("crossq", 14, nets=critic), at_least=4).in_torch == {}


@pytest.mark.parametrize("name", ["sac", "td3", "cql", "clip_ppo"])
def test_a_shared_trunk_is_replayed(name):
    assert replayed(updates(name, CALLS, "shared")).in_torch == {}


def test_a_hard_update_keeps_its_period_with_no_new_recording():
    assert replayed(updates("dqn", 60, hard=True), at_least=45).recordings == 2


@pytest.mark.parametrize("estimator", [ValueEstimators.TD1, ValueEstimators.TDLambda])
def test_targets_of_several_steps_are_replayed(estimator):
    assert replayed(updates("ddpg", CALLS, shape=(3, 5), estimator=estimator)).in_torch == {}


def test_a_bounded_temperature_is_replayed():
    assert (
        replayed(updates("sac", CALLS, min_alpha=0.699, max_alpha=0.701, skip_done_states=True)).in_torch
        == {}
    )


@pytest.mark.parametrize("shifted", [False, True])
def test_advantages_are_replayed(shifted):
    def program(wrap):
        advantage = GAE(
            gamma=0.9, lmbda=0.8, value_network=ValueOperator(MLP(OBSERVATION, 1, depth=1)), shifted=shifted
        )
        estimate = wrap(advantage)
        return [estimate(make_batch("sac", (3, 5), seed=i)).to_dict() for i in range(CALLS)]

    assert replayed(program).in_torch == {}


def test_a_researchers_own_loss_leaves_nothing_to_torch():
    def program(wrap):
        cell, head = (
            nn.GRUCell(4, 8),
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 10)),
        )
        both, levels = nn.ModuleList([cell, head]), (torch.arange(5) + 0.5) / 5
        optimizer = torch.optim.AdamW(both.parameters(), 1e-3, eps=1e-5)

        @wrap
        def update(batch):
            state = None
            for step in batch["steps"].unbind(1):
                state = cell(step, state)
            quantiles = head(state).view(-1, 2, 5)[torch.arange(6), batch["action"]]
            error = batch["target"][:, None] - quantiles[..., None]
            huber = nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
            loss = ((levels[:, None] - (error < 0).float()).abs() * huber).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        for i in range(40):
            steps = torch.stack([data(i), data(i + 100), data(i + 200)], 1)
            yield update(TensorDict(steps=steps, action=torch.randint(2, (6,)), target=torch.randn(6, 5)))
        yield snapshot(both)

    assert replayed(program).in_torch == {}
