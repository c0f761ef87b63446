"""Each loss is one graph, forward and backward, that a training loop never recompiles."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch._dynamo.testing import CompileCounterWithBackend

from rlrs.modules import OneHotCategorical, ProbabilisticActor, TanhNormal
from rlrs.objectives import SoftUpdate

from .algorithms import ACTION, FIRST, HIDDEN, OFF_POLICY, ROWS, make_batch, make_loss, networks, nudge, total


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def assert_trains_as_in_eager(
    name, loss, *, without=(), backend="aot_eager", between=lambda loss, step: None
):
    losses = [loss, copy.deepcopy(loss)]
    counter = CompileCounterWithBackend(backend)
    calls = [torch.compile(loss, fullgraph=True, backend=counter), losses[1]]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in losses]
    updaters = [SoftUpdate(each, tau=0.3) if name in OFF_POLICY else None for each in losses]
    for step in range(10):
        results = []
        for each, call, optimizer, updater in zip(losses, calls, optimizers, updaters, strict=True):
            batch = make_batch(name, seed=step).exclude(*without)
            batch["priority_weight"] = torch.linspace(0.2, 1, ROWS)
            batch["steps_to_next_obs"] = 1 + (step + torch.arange(ROWS).unsqueeze(-1)) % 3
            between(each, step)
            torch.manual_seed(step)
            outputs = call(batch)
            optimizer.zero_grad()
            total(outputs).backward()
            optimizer.step()
            if updater is not None:
                updater.step()
            results.append((outputs.to_dict(), batch.to_dict(), each.state_dict()))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


def tanh_actor():
    head = networks()["stochastic"][0]
    return ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)


@pytest.mark.parametrize("name", [name for name in FIRST if name != "clip_ppo"])
@pytest.mark.long
def test_ten_updates_use_one_graph(name):
    options = {"redq": {"num_qvalue_nets": 3}, "redq_deprecated": {"num_qvalue_nets": 2}}.get(name, {})
    assert_trains_as_in_eager(name, make_loss(name, nets={"stochastic": tanh_actor()}, **options))


def test_a_shared_trunk_before_a_graph_break():
    loss = make_loss("reinforce", trunk="shared")
    loss.critic_network[1].module.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    losses = [loss, copy.deepcopy(loss)]
    for call in (torch.compile(loss, backend="aot_eager"), losses[1]):
        total(call(make_batch("reinforce"))).backward()
    torch.testing.assert_close(*({key: p.grad for key, p in each.named_parameters()} for each in losses))


def test_scheduled_coefficients_do_not_recompile():
    def anneal(loss, step):
        loss.clip_epsilon = 0.3 - 0.02 * step
        loss.entropy_coeff = 0.1 / (1 + step)

    loss = make_loss(
        "clip_ppo", trunk="shared", separate_losses=True, clip_value=0.2, normalize_advantage=True
    )
    assert_trains_as_in_eager("clip_ppo", loss, between=anneal)


def test_shared_trunk_and_bounded_temperature():
    loss = make_loss("sac", trunk="shared", separate_losses=True, min_alpha=0.65, max_alpha=0.75)
    assert_trains_as_in_eager("sac", loss)


def test_advantage_estimated_inside_the_graph():
    assert_trains_as_in_eager("a2c", make_loss("a2c"), without=["advantage", "value_target", "state_value"])


def test_discrete_actor_whose_features_the_critic_reads():
    nets = networks("actor")
    logits = TensorDictModule(torch.nn.Linear(HIDDEN, ACTION), ["hidden"], ["logits"])
    body = TensorDictSequential(nets["stochastic"][0], logits)
    actor = ProbabilisticActor(body, ["logits"], distribution_class=OneHotCategorical)
    loss = make_loss("clip_ppo", trunk="actor", nets={"stochastic": actor}, separate_losses=True)
    assert_trains_as_in_eager("clip_ppo", loss, backend="eager")


@pytest.mark.long
def test_redq_with_a_list_of_critics():
    critics = [networks()["q"] for _ in range(2)]
    nudge(critics[0].parameters())
    loss = make_loss("redq", nets={"q": critics}, num_qvalue_nets=2)
    assert_trains_as_in_eager("redq", loss, backend="eager")
