"""CUDA graphs. The same programs run on a stand-in, which tests all but the calls of CUDA itself."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Normal

import rlrs
from rlrs._capture import _branches
from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, ReplayBuffer
from rlrs.envs import GymEnv
from rlrs.modules import MLP, TanhNormal, ValueOperator
from rlrs.objectives import HardUpdate, SoftUpdate
from rlrs.objectives.value import GAE
from tests.capture import graph_stand_in
from tests.capture.test_programs import compare
from tests.capture.twins import CALLS, data, network, replayed, snapshot
from tests.objectives.algorithms import ALL, OBSERVATION, WITH_TARGETS, make_batch, make_loss, networks, total


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    graph_stand_in.install(monkeypatch)
    return "cpu"


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("stand-in", name) for name in ("sac", "dqn", "clip_ppo")),
        *(pytest.param("cuda", name, marks=pytest.mark.cuda) for name in ALL),
    ],
    indirect=["device"],
)
def test_updates_match_eager_ones(device, name):
    def program(wrap):
        loss = make_loss(name, nets=networks(distribution=TanhNormal)).to(device)
        optimizer = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5, fused=name != "dqn")
        scheduler, updater = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), None
        if name == "dqn":
            updater = HardUpdate(loss, value_network_update_interval=5)
        elif name in WITH_TARGETS:
            updater = SoftUpdate(loss, tau=0.05)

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

        for i in range(CALLS):
            batch = make_batch(name, seed=i).to(device)
            yield update(batch).to_dict(), batch.to_dict(), snapshot(loss)
            scheduler.step()

    assert "; 1 CUDA graphs" in replayed(program)


OPTIMIZERS = {
    "Adam": lambda given: torch.optim.Adam(given, 0.01),
    "fused Adam": lambda given: torch.optim.Adam(given, 0.01, (0.5, 0.9), 1e-3, 0.1, True, fused=True),
    "AdamW": lambda given: torch.optim.AdamW(given, 0.01, weight_decay=0.3, maximize=True, foreach=False),
    "tensor rate": lambda given: torch.optim.Adam(given, torch.tensor(0.01), foreach=False),
    "RMSprop": lambda given: torch.optim.RMSprop(given, 0.01, momentum=0.5, centered=True),
    "SGD": lambda given: torch.optim.SGD(given, 0.01, momentum=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_number_of_an_optimizer_is_followed(device, name):
    def program(wrap):
        net = network().to(device)
        optimizer = OPTIMIZERS[name](net.parameters())
        (group,) = optimizer.param_groups

        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()

        for i in range(CALLS):
            group["lr"] *= 0.9
            if i > 12:
                group.update({"betas": (0.8 - i / 100, 0.9)} if "betas" in group else {"momentum": i / 50})
            update(data(i).to(device))
            yield snapshot(net), [{k: v.clone() for k, v in x.items()} for x in optimizer.state.values()]

    assert replayed(program).recordings == 1


def test_a_gradient_that_is_kept_is_never_changed(device):
    def program(wrap):
        net = network().to(device)

        @wrap
        def work(x):
            net.zero_grad()
            net(x).sum().backward()

        for i in range(CALLS):
            work(data(i).to(device))
            yield net[0].weight.grad if i % 3 else net[0].bias.grad[:2]

    replayed(program)


def test_a_random_program_leaves_what_it_does_eagerly(device):
    """Those whose arguments overlap what they write run eagerly."""
    shapes, count = [(4, 4), (3, 5), (1, 6), (33, 33), (7, 1)], 200 if device == "cuda" else 24
    replays = [compare(seed, shapes[seed % 5], 4 + seed % 29, device) for seed in range(count)]
    assert replays.count(3) > count // 2


def test_independent_work_is_in_different_lanes(monkeypatch):
    graph_stand_in.install(monkeypatch)
    planned, plan = [], _branches.jobs_of
    monkeypatch.setattr(_branches, "jobs_of", lambda *given: planned.append(plan(*given)) or planned[-1])
    work = rlrs.capture(lambda x: x.sin().exp() + x.cos().abs(), strict=True)
    for i in range(3):
        work(data(i))
    assert [job[1:] for job in planned[0]] == [(0, []), (0, []), (1, []), (1, []), (0, [3])]


@pytest.mark.cuda
def test_convolutions_attention_and_advantages_are_replayed():
    def program(wrap):
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
        net = nn.Sequential(*layers, nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True)).cuda()
        critic = ValueOperator(MLP(OBSERVATION, 1, depth=1))
        advantage = GAE(gamma=0.9, lmbda=0.8, value_network=critic).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 1e-3)

        @wrap
        def work(pixels, batch):
            optimizer.zero_grad()
            net(pixels)[..., 0].sum().backward()
            optimizer.step()
            return advantage(batch)

        for i in range(CALLS):
            batch = make_batch("sac", (3, 5), seed=i).cuda()
            yield work(torch.randn(6, 1, 10, 10).cuda(), batch).to_dict(), snapshot(net)

    replayed(program, rtol=1e-2, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("fused", [False, True])
def test_a_replayed_update_does_not_wait_for_the_device(fused):
    loss = make_loss("sac", nets=networks(distribution=TanhNormal)).cuda()
    optimizer, batch = torch.optim.Adam(loss.parameters(), fused=fused), make_batch("sac").cuda()
    updater = SoftUpdate(loss, tau=0.05)

    @rlrs.capture(strict=True)
    def update(batch):
        optimizer.zero_grad()
        total(loss(batch)).backward()
        optimizer.step()
        updater.step()

    for _ in range(20):
        update(batch.copy())
    before, held_up = update.report().replays, torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    held_up.record()
    for _ in range(3):
        update(batch.copy())
    assert not held_up.query()
    assert update.report().replays == before + 3


@pytest.mark.cuda
def test_replays_on_two_streams_do_not_share_their_memory_at_once():
    work, streams = rlrs.capture(lambda x: x.cumsum(0) * 2), [torch.cuda.Stream() for _ in range(2)]
    given, found = [torch.full([1 << 22], float(i % 3), device="cuda") for i in range(30)], []
    torch.cuda.synchronize()
    for i, x in enumerate(given):
        with torch.cuda.stream(streams[i % 2]):
            found.append(work(x))
    torch.cuda.synchronize()
    assert all(torch.equal(ours, x.cumsum(0) * 2) for ours, x in zip(found, given, strict=True))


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

    assert "; 2 CUDA graphs" in replayed(program)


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


@pytest.mark.cuda
def test_a_collector_draws_in_the_background_while_graphs_are_made():
    class Noisy(nn.Linear):
        def forward(self, observation):
            return (super().forward(observation) + torch.randn(1, device="cuda")).tanh()

    rb, x = ReplayBuffer(storage=LazyTensorStorage(1000)), torch.ones(8, device="cuda")
    policy = TensorDictModule(Noisy(3, 1).cuda(), ["observation"], ["action"])
    collector = Collector(
        GymEnv("Pendulum-v1"), policy, frames_per_batch=20, total_frames=-1, replay_buffer=rb
    )
    collector.start()
    assert rb.wait_until_sampleable(20, timeout=60)
    for _ in range(4):
        work = rlrs.capture(lambda x: sum(x.sin() * i for i in range(100)), strict=True)
        assert all(torch.allclose(work(x), x.sin() * 4950) for _ in range(3))
    assert collector.is_running()
    collector.shutdown()


@pytest.mark.cuda
def test_what_cuda_cannot_capture_runs_eagerly_and_spoils_nothing():
    x, work = torch.eye(3, device="cuda") * 2, rlrs.capture(lambda x: torch.linalg.eigh(x.sin())[0] + x.cos())
    with pytest.warns(rlrs.CaptureWarning):
        found = [work(x) for _ in range(6)]
    assert all(torch.equal(each, found[0]) for each in found)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    replayed(lambda wrap: map(wrap(torch.rand_like), [x] * CALLS))
