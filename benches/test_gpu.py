"""On one card: SAC's captured update, and a host table's traffic with the card, beside TorchRL's."""

import functools
import importlib

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, NormalParamExtractor, TensorDictModule
from torch import nn

import rlrs.data

pytestmark = pytest.mark.cuda
# HalfCheetah's sizes.
OBSERVATION, ACTION, CELLS, ROWS = 17, 6, 256, 256
# Calls for each wait, since in training the host works ahead of the card.
BURST = 10


def finished(call, count=1):
    def burst():
        for _ in range(count):
            call()
        torch.cuda.synchronize()

    return burst


def steps(rows, observe=lambda rows: torch.randn(rows, OBSERVATION)):
    ends = torch.rand(rows, 1) < 0.01
    after = {
        "observation": observe(rows),
        "reward": torch.randn(rows, 1),
        "done": ends,
        "terminated": ends.clone(),
    }
    entries = {"observation": observe(rows), "action": torch.rand(rows, ACTION) - 0.5, "next": after}
    return TensorDict(entries, [rows])


def sac(library, wrap, warm_calls):
    data, modules, objectives = (
        importlib.import_module(f"{library}.{x}") for x in ("data", "modules", "objectives")
    )
    mlp = functools.partial(modules.MLP, num_cells=[CELLS, CELLS], activation_class=nn.ReLU, device="cuda")
    head = nn.Sequential(mlp(OBSERVATION, 2 * ACTION), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=data.Bounded(-1, 1, (ACTION,), device="cuda"),
        distribution_class=modules.TanhNormal,
    )
    critic = modules.ValueOperator(mlp(OBSERVATION + ACTION, 1), ["observation", "action"])
    loss = objectives.SACLoss(actor, critic, target_entropy=-float(ACTION)).cuda()
    loss.make_value_estimator(gamma=0.99)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-6, fused=True, capturable=True)
    updater, batch = objectives.SoftUpdate(loss, tau=0.005), steps(ROWS).cuda()

    @wrap
    def update(batch):
        terms = loss(batch)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
        return terms.detach()

    finished(lambda: update(batch.copy()), warm_calls)()
    return finished(lambda: update(batch.copy()), BURST)


def captured():
    # After so many calls the comparisons with an eager one, at doubling intervals, have become rare.
    return sac("rlrs", rlrs.capture(strict=True), 2100)


def graphed(update):
    return CudaGraphModule(update, in_keys=[], out_keys=[], warmup=5, device=torch.device("cuda", 0))


def test_sac_beside_eager(race):
    calls = {"rlrs": captured(), "eager": sac("rlrs", lambda update: update, 3)}
    calls["TorchRL eager"] = sac("torchrl", lambda update: update, 3)
    race("CUDA captured SAC update, 256 cells, batch 256", calls, {"eager": 4}, per=BURST, rounds=9)


def test_sac_beside_a_compiled_graph(race):
    peer = "TorchRL, torch.compile and CudaGraphModule"
    calls = {"rlrs": captured(), peer: sac("torchrl", lambda update: graphed(torch.compile(update)), 10)}
    race("CUDA captured SAC update, beside a compiled one", calls, {peer: 1}, per=BURST)


def many_fields(rows):
    return TensorDict({f"field {at}": torch.randn(rows, 4) for at in range(40)}, [rows])


def pixel_steps(rows):
    return steps(rows, lambda rows: torch.randint(256, (rows, 4, 84, 84), dtype=torch.uint8))


KINDS = {"state rows": (steps, 100_000, 256), "rows of 40 fields": (many_fields, 100_000, 256)}
KINDS["pixel rows"] = pixel_steps, 4000, 32


def buffers(kind):
    make, capacity, _ = KINDS[kind]
    theirs, rows = importlib.import_module("torchrl.data"), make(capacity)
    both = (
        rlrs.data.TensorDictReplayBuffer(storage=rlrs.data.LazyTensorStorage(capacity, device="cuda")),
        theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(capacity, device="cpu")),
    )
    for each in both:
        each.extend(rows)
    return both


@pytest.mark.parametrize("kind", KINDS)
def test_delivery(race, kind):
    (ours, theirs), size = buffers(kind), KINDS[kind][2]
    calls = {"rlrs": lambda: ours.sample(size), "TorchRL": lambda: theirs.sample(size).to("cuda")}
    calls = {name: finished(call) for name, call in calls.items()}
    race(f"CUDA sample {size} {kind} from a host table onto the card", calls)


@pytest.mark.parametrize("kind", KINDS)
def test_writing(race, kind):
    (ours, theirs), rows = buffers(kind), KINDS[kind][0](64).cuda()
    calls = {"rlrs": lambda: ours.extend(rows), "TorchRL": lambda: theirs.extend(rows.copy())}
    race(f"CUDA write 64 {kind} from the card into a host table", calls)
