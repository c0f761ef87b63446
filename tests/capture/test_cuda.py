"""CUDA graphs. The same programs run on a stand-in, which tests all but the calls of CUDA itself."""

import dataclasses

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.distributions import Normal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlrs._capture import _cuda, _recording
from rlrs.modules import TanhNormal
from rlrs.objectives import HardUpdate, SoftUpdate
from tests.capture.twins import CALLS, data, network, replayed, snapshot
from tests.objectives.algorithms import make_batch, make_loss, networks, total


class Graph(TorchDispatchMode):
    """Like a CUDA graph: capturing changes nothing, and each replay uses the same memory."""

    def __init__(self, work, device, earlier):
        super().__init__()
        self.calls = []
        with torch.random.fork_rng(), self:
            work()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        zeros = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        result = args[0] if func._schema.is_mutable else func(*zeros[0], **zeros[1])
        self.calls.append((func, args, kwargs, None if func._schema.is_mutable else result))
        return None if not func._schema.returns else result

    def replay(self):
        for func, args, kwargs, fixed in self.calls:
            result = func(*args, **kwargs)
            for to, made in (
                zip(tree_leaves(fixed), tree_leaves(result), strict=False) if fixed is not None else ()
            ):
                to.copy_(made)


class Runner(_cuda.GraphRunner):
    """Takes only an optimizer's numbers and step counts, and what comes of them, to be on the CPU."""

    def __init__(self, trace, inputs, results, *_):
        steps = [op for op in trace.ops if op.name in ("adam", "sgd")]
        numbers = {op.args[1].buffer for op in steps}
        numbers |= {member[2].buffer for op in steps if op.name == "adam" for member in op.args[2]}
        self.on_host = numbers
        held = {place for place, buffer in enumerate(inputs) if buffer in Runner.held}
        real = trace.buffers
        trace.buffers = [dataclasses.replace(real[0], device=torch.device("cuda")), *real[1:]]
        self.real = real[0]
        super().__init__(trace, inputs, results, held)

    def _add(self, op):
        self._trace.buffers[0], self._device = self.real, torch.device("cpu")
        if op.inputs() and all(map(self._is_on_host, op.inputs())):
            self.on_host |= {ref.buffer for ref in op.results if ref}
        super()._add(op)

    def _is_on_host(self, ref):
        return ref.buffer in self.on_host


@pytest.fixture(params=["stand-in", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    prepare = _recording.Recording.prepare

    def on_stand_in(recording, copies):
        Runner.held = {buffer for buffer, (kind, _) in recording.behaviour.inputs if kind == "held"}
        prepare(recording, copies)

    monkeypatch.setattr(_cuda, "_graph_of", Graph)
    monkeypatch.setattr(_recording, "NativeRunner", Runner)
    monkeypatch.setattr(_recording.Recording, "prepare", on_stand_in)
    return "cpu"


@pytest.mark.parametrize(("name", "hard"), [("sac", False), ("dqn", True), ("td3", False)])
def test_updates_match_eager_ones(device, name, hard):
    def program(wrap):
        loss = make_loss(name, nets=networks(distribution=TanhNormal)).to(device)
        optimizer = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        updater = HardUpdate(loss, value_network_update_interval=5) if hard else SoftUpdate(loss, tau=0.05)

        @wrap
        def update(batch):
            terms = loss(batch)
            optimizer.zero_grad()
            total(terms).backward()
            optimizer.step()
            updater.step()
            return terms.detach()

        for i in range(CALLS):
            batch = make_batch(name, seed=i).to(device)
            yield update(batch).to_dict(), batch["td_error"], snapshot(loss)
            scheduler.step()

    assert "CUDA graphs" in replayed(program)


def test_gradients_accumulate_and_arguments_change_and_parameters_move(device):
    def program(wrap):
        net = network().to(device)

        @wrap
        def work(batch):
            net(batch["x"].mul_(2)).sum().backward()
            return batch["x"][0]

        for i in range(2 * CALLS):
            if i == 20:
                net[0].weight.data = net[0].weight.data + 1
            batch = TensorDict(x=data(i).to(device))
            yield work(batch), batch["x"], batch["x"]._version, snapshot(net)

    replayed(program)


def test_a_failed_check_comes_before_the_step(device):
    def program(wrap):
        net = network().to(device)
        optimizer = torch.optim.Adam(net.parameters())

        @wrap
        def update(x):
            optimizer.zero_grad()
            Normal(net(x), 1.0).log_prob(x[:, :2]).sum().backward()
            optimizer.step()

        for i in range(CALLS):
            if i == 12:
                with pytest.raises(ValueError, match="parameter loc"):
                    update(data(i).to(device) * torch.nan)
            update(data(i).to(device))
            yield snapshot(net), [state["step"].clone() for state in optimizer.state.values()]

    assert "2 CUDA graphs" in replayed(program)


def test_operations_that_would_wait_for_the_device_are_replaced(device):
    def work(x):
        noise = (Normal(x, x.abs() + 1, validate_args=False).sample([1000]) - x) / (x.abs() + 1)
        x[x > 0] = 0.5
        return x, noise.mean().round(decimals=1), noise.std().round(decimals=1)

    def program(wrap):
        step = wrap(work)
        yield from (step(data(i).to(device)) for i in range(CALLS))
        for signature in getattr(step, "_signatures", {}).values():
            names = {op.name for stage in signature.recordings[0].runner._stages for op in stage.on_device}
            assert not names & {"normal", "index_put_"}

    replayed(program)


def test_a_failed_check_comes_before_a_lookup(device):
    def program(wrap):
        work = wrap(lambda logits, action: torch.distributions.Categorical(logits=logits).log_prob(action))
        for i in range(CALLS):
            if i == 12:
                with pytest.raises(ValueError, match="support"):
                    work(data(i).to(device), torch.full([6], 9, device=device))
            yield work(data(i).to(device), torch.full([6], i % 4, device=device))

    replayed(program)


def test_an_argument_that_is_a_view_of_what_is_written_is_not_copied(device):
    def program(wrap):
        held = nn.Parameter(torch.zeros(8, device=device), requires_grad=False)
        work = wrap(lambda x: held.add_(1)[:4] + x)
        return [work(held[4:] if i % 3 == 0 else data(i)[0].to(device)) for i in range(2 * CALLS)]

    replayed(program)
