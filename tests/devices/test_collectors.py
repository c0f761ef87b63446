import inspect
import pickle
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack
from tensordict.nn import TensorDictModule

from rlrs.collectors import AsyncCollector, Collector, MultiSyncCollector
from rlrs.collectors._placement import bound_for
from rlrs.data import Bounded, DeviceStorage, LazyTensorStorage, MultiStep, ReplayBuffer, SliceSampler
from rlrs.envs import TransformedEnv, VecNorm
from rlrs.envs._processes import current_gpu
from tests.devices.device import CPU, DEVICE, IS_CUDA, assert_on, copies, syncs
from tests.devices.worlds import Fleet, MaskedFleet, actor, assert_matches, pendulum
from tests.envs.toys import wait_until

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
WORLDS = {"simulator": lambda: pendulum(num_envs=3), "own": Fleet, "own by mask": MaskedFleet}
each_world = pytest.mark.parametrize("make", WORLDS.values(), ids=WORLDS)


def collect(make, policy, count=2, **options):
    collector = Collector(make, policy, frames_per_batch=12, total_frames=12 * count, **options)
    return list(collector)


def assert_all_match(ours, on_host, device=DEVICE):
    for pair in zip(ours, on_host, strict=True):
        assert_matches(*pair, device)


def scaled(policy, factor):
    with torch.no_grad():
        policy.module.weight.mul_(factor)
    return policy


@pytest.mark.parametrize("make", [WORLDS["simulator"], Fleet], ids=["simulator", "own"])
@pytest.mark.parametrize("made_on", [CPU, DEVICE], ids=["host policy", "device policy"])
@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({}, CPU),
        ({"device": DEVICE}, DEVICE),
        ({"device": DEVICE.type, "storing_device": "cpu"}, CPU),
        ({"device": DEVICE, "policy_device": "cpu"}, DEVICE),
        ({"policy_device": DEVICE}, CPU),
        ({"env_device": DEVICE}, DEVICE),
        ({"storing_device": DEVICE}, DEVICE),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_devices(make, made_on, options, stored):
    policy = actor(made_on)
    assert_all_match(collect(make, policy, **options), collect(make, actor()), stored)
    assert_on(policy, made_on)


@pytest.mark.parametrize("layout", ["padded", "cat"])
def test_whole_trajectories_of_n_step_transitions(layout):
    options = {"max_frames_per_traj": 3, "postproc": MultiStep(0.9, 2), "traj_format": layout}
    ours = collect(Fleet, actor(DEVICE), device=DEVICE, trajs_per_batch=2, **options)
    assert ours
    assert_all_match(ours, collect(Fleet, actor(), trajs_per_batch=2, **options))


OPTIONS = {
    "max_frames_per_traj": 3,
    "reset_at_each_iter": True,
    "postproc": lambda batch: batch.set("twice", batch["score"] * 2),
    "split_trajs": True,
    "track_traj_ids": False,
    "set_truncated": True,
    "track_policy_version": True,
    "trust_policy": True,
    "compile_policy": {"warmup": 99},
    "capture_policy": False,
    "auto_register_policy_transforms": True,
    "post_collect_hook": lambda batch: batch["score"].add_(1),
}


def test_every_option_is_here():
    elsewhere = {
        *("device", "storing_device", "policy_device", "env_device", "init_random_frames", "replay_buffer"),
        *("cudagraph_policy", "trajs_per_batch", "traj_format"),
    }
    without_tensors = {
        *("self", "create_env_fn", "create_env_kwargs", "policy", "policy_factory", "kwargs"),
        *("frames_per_batch", "total_frames", "exploration_type", "pre_collect_hook", "replay_write_mode"),
        *("backend", "backend_options", "num_collectors", "sync", "no_cuda_sync"),
    }
    assert set(inspect.signature(Collector.__init__).parameters) == {*OPTIONS, *elsewhere, *without_tensors}


@pytest.mark.parametrize("world", ["simulator", "own"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(world, name):
    make, option = lambda: WORLDS[world]().add_truncated_keys(), {name: OPTIONS[name]}
    assert_all_match(collect(make, actor(DEVICE), device=DEVICE, **option), collect(make, actor(), **option))


def test_an_option_that_is_not_implemented_is_refused():
    with pytest.raises(NotImplementedError, match="return_same_td"):
        collect(Fleet, None, device=DEVICE, return_same_td=True)


@each_world
@pytest.mark.parametrize("has_policy", [True, False])
def test_random_frames(make, has_policy):
    policy = actor(DEVICE) if has_policy else None
    first, second = collect(make, policy, device=DEVICE, init_random_frames=12)
    assert_on([first, second])
    assert set(first.keys(True)) == set(second.keys(True))
    assert len(set(first["action"].flatten().tolist())) == 12
    if has_policy:
        assert not first["score"].any()
        torch.testing.assert_close(second["action"].cpu(), second["score"].tanh().float().cpu())


def test_an_environment_without_a_device_is_followed():
    batches = collect(Fleet(DEVICE, labelled=False), actor(), track_policy_version=True)
    assert_all_match(batches, collect(Fleet, actor(), track_policy_version=True))


def test_a_policy_of_buffers_alone_is_moved():
    def make():
        policy = actor()
        weight = policy.module.weight.data
        del policy.module.weight
        policy.module.register_buffer("weight", weight)
        return policy

    assert_all_match(collect(Fleet, make(), device=DEVICE), collect(Fleet, make()))


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("kind", "options", "a_step", "a_batch"),
    [(Fleet, {}, 1, 0), (MaskedFleet, {}, 0, 1), (MaskedFleet, {"allow_done_after_reset": True}, 0, 0)],
)
def test_rows_stay_on_the_device(steps, kind, options, a_step, a_batch):
    buffer = ReplayBuffer(storage=DeviceStorage(18, DEVICE))
    collector = Collector(
        kind(DEVICE, **options), actor(DEVICE), frames_per_batch=3 * steps, replay_buffer=buffer
    )
    collector.next()
    with copies() as crossed, syncs() as found:
        for _ in range(5):
            collector.next()
    assert len(found) == 5 * (steps * a_step + a_batch) >= crossed["to host"]
    assert not crossed["to device"]
    on_host = Collector(Fleet, actor(), frames_per_batch=3 * steps, total_frames=18 * steps)
    assert_matches(buffer[:18].rename(None), torch.cat(list(on_host)).rename(None))
    assert collector.state_dict()["trajectories"] == on_host.state_dict()["trajectories"]


def test_slices_of_collected_rows_are_those_of_the_host():
    def draw(storage, device):
        torch.manual_seed(0)
        buffer = ReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=3))
        collect(MaskedFleet(device), actor(device), 3, replay_buffer=buffer)
        return buffer.sample(24)

    assert_matches(draw(DeviceStorage(36, DEVICE, ndim=2), DEVICE), draw(LazyTensorStorage(36, ndim=2), None))


def test_a_simulator_on_the_host_costs_one_transfer_each_way():
    collector = Collector(WORLDS["simulator"], actor(DEVICE), frames_per_batch=12, device=DEVICE)
    collector.next()
    with copies() as crossed, syncs() as found:
        batch = collector.next()
    assert_on(batch)
    # The batch is the fifth.
    assert (crossed, len(found)) == ({"to device": 4 + 1, "to host": 4}, 4)


@each_world
def test_a_buffer_is_filled_in_the_background(make):
    def fill(device):
        buffer = ReplayBuffer(storage=LazyTensorStorage(6, device=device))
        options = {"frames_per_batch": 12, "total_frames": 24, "replay_buffer": buffer, "device": device}
        collector = Collector(make, actor(device), **options)
        collector.start()
        wait_until(lambda: not collector.is_running())
        collector.shutdown()
        return buffer[:6]

    assert_matches(fill(DEVICE), fill(CPU))


@pytest.mark.parametrize(("learns", "acts"), [(DEVICE, DEVICE), (DEVICE, CPU), (CPU, DEVICE)], ids=str)
def test_weights_and_state_cross(learns, acts):
    def history(learns, acts):
        def make():
            env = TransformedEnv(Fleet(), VecNorm(eps=1e-2))
            return Collector(env, actor(learns), frames_per_batch=6, device=acts, track_policy_version=True)

        collector, resumed = make(), make()
        batches = [collector.next()]
        scaled(collector.policy, 2)
        collector.update_policy_weights_()
        batches.append(collector.next())
        resumed.load_state_dict(collector.state_dict())
        batches.append(resumed.next())
        resumed.update_policy_weights_(TensorDict.from_module(scaled(actor(acts), -1)))
        assert_on(resumed.policy, learns)
        return [*batches, resumed.next()]

    assert_all_match(history(learns, acts), history(CPU, CPU), acts)


def bounded_actor(device):
    policy = actor(device)
    policy.bounds, policy.offset = Bounded(-1, 1, (1,), device), torch.ones(2, device=device)
    return policy


def test_a_policy_bound_for_the_host_has_nothing_of_the_device():
    policy = bounded_actor(DEVICE)
    data = pickle.dumps(bound_for(policy, "cpu"))
    with copies() as crossed:
        arrived = pickle.loads(data)
    assert not crossed
    assert_on([arrived, arrived.offset, arrived.bounds.rand()], CPU)
    assert isinstance(arrived.module.weight, torch.nn.Parameter)
    assert arrived.module.weight.tolist() == policy.module.weight.tolist()
    assert_on([policy, policy.offset])


class Unsendable(TensorDictModule):
    """It refuses to arrive in a process with its weights on the device."""

    def __setstate__(self, state):
        super().__setstate__(state)
        assert_on(self, CPU)


def assert_no_cuda(batch):
    assert not torch.cuda.is_initialized()


def test_workers_on_the_host_serve_a_learner_on_the_device():
    learner = actor(DEVICE)
    policy = Unsendable(learner.module, learner.in_keys, learner.out_keys)
    options = {"frames_per_batch": 8, "policy_device": "cpu", "storing_device": DEVICE.type}
    collector = MultiSyncCollector([pendulum] * 2, policy, post_collect_hook=assert_no_cuda, **options)
    on_host = Collector(pendulum, actor(), frames_per_batch=4)
    try:
        ours, expected = [], []
        # Later batches come through shared memory, which is used again at once.
        for _ in range(4):
            ours.append(collector.next().exclude("collector")[1])
            expected.append(on_host.next().exclude("collector"))
            scaled(policy, 1.5), scaled(on_host.policy, 1.5)
            collector.update_policy_weights_()
        assert_all_match(ours, expected)
        assert_on(collector.state_dict()["worker0"]["policy_state_dict"], CPU)
    finally:
        collector.shutdown()


def test_a_worker_on_the_device_gives_batches_there():
    collector = AsyncCollector(lambda: Fleet(DEVICE), actor(DEVICE), frames_per_batch=12, total_frames=36)
    try:
        assert_all_match(list(collector), collect(Fleet, actor(), 3))
        assert len(collector._shared.blocks) > 0
    finally:
        collector.shutdown()


def test_a_worker_processes_on_the_device_before_a_buffer():
    def postproc(batch):
        assert_on(batch)
        return OPTIONS["postproc"](batch)

    buffer = ReplayBuffer(storage=LazyTensorStorage(6, device="cpu"))
    options = {"frames_per_batch": 12, "total_frames": 24, "device": DEVICE, "postproc": postproc}
    collector = AsyncCollector(WORLDS["simulator"], actor(), replay_buffer=buffer, **options)
    try:
        assert list(collector) == [None, None]
    finally:
        collector.shutdown()
    expected = torch.cat(collect(WORLDS["simulator"], actor(), postproc=OPTIONS["postproc"]))
    assert_matches(buffer[:6].rename(None), expected.rename(None), CPU)


def test_workers_refuse_a_buffer_that_they_would_copy():
    buffer = SimpleNamespace(storage=SimpleNamespace(device=DEVICE))
    with pytest.raises(ValueError, match="a copy of its own"):
        AsyncCollector(pendulum, frames_per_batch=4, replay_buffer=buffer)
    with pytest.raises(RuntimeError, match="DeviceStorage"):
        AsyncCollector(
            pendulum, frames_per_batch=4, replay_buffer=ReplayBuffer(storage=DeviceStorage(4, DEVICE))
        )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        lambda rows: rows.refine_names("time"),
        lambda rows: lazy_stack([rows, rows.clone()]),
        lambda rows: rows.refine_names("time").set("text", NonTensorData("a", batch_size=[2])),
    ],
    ids=["plain", "named", "lazy", "with text"],
)
def test_the_wire_labels_rows_truly(wrap):
    wire = pytest.importorskip("rlrs.integrations.ray._wire", exc_type=ImportError)
    rows = wrap(TensorDict(a=torch.arange(2), b={"c": torch.ones(2)}, batch_size=[2], device=DEVICE))
    arrived = wire.unpack(wire.pack(rows))
    assert_on(arrived, CPU)
    assert {arrived.device, arrived["b"].device} <= {None, CPU}
    assert (arrived.names, arrived["a"].tolist()) == (rows.names, rows["a"].tolist())
    assert_on(arrived.to(DEVICE))


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"policy_device": "cpu"}, CPU),
        ({"policy_device": "cpu", "storing_device": DEVICE}, DEVICE),
        ({"device": DEVICE, "collector_kwargs": {"policy_device": "cpu"}}, DEVICE),
    ],
)
def test_ray_sends_a_host_policy_and_stores_where_it_is_told(options, stored, monkeypatch):
    module = pytest.importorskip("rlrs.integrations.ray._collector", exc_type=ImportError)
    actors = []

    def start(self, arguments, options):
        actors.append(module._Actor(0, 1, pickle.loads(module.cloudpickle.dumps(arguments[0])), {}))
        remote = SimpleNamespace(remote=actors[0].collect)
        self._workers.append(module._Worker(0, SimpleNamespace(collect=remote), 12))

    here = SimpleNamespace(get=lambda value: value, wait=lambda values, **_: (values, []))
    for owner, name, value in (
        (module, "ray", here),
        (module, "connect", lambda config: None),
        (module.RayCollector, "_start", start),
        (torch, "set_num_threads", lambda count: None),
    ):
        monkeypatch.setattr(owner, name, value)
    collector = module.RayCollector(Fleet, actor(DEVICE), frames_per_batch=12, sync=True, **options)
    assert_on(actors[0]._collector.policy, CPU)
    assert_all_match([collector.next(), collector.next()], collect(Fleet, actor()), stored)


@each_world
@pytest.mark.filterwarnings("ignore:This module is instantiated on a machine without CUDA")
def test_a_graph_that_warms_up_acts_as_the_policy_does(make):
    if not IS_CUDA and torch.cuda.is_available():
        pytest.skip("tensordict would use the GPU's streams")
    batches = collect(make, actor(DEVICE), 1, device=DEVICE, cudagraph_policy={"warmup": 9})
    assert_all_match(batches, collect(make, actor(), 1))


GRAPHS = {"cudagraph_policy": {"cudagraph_policy": True}, "capture_policy": {"capture_policy": True}}


@pytest.mark.cuda
@each_world
@pytest.mark.parametrize("option", GRAPHS.values(), ids=GRAPHS)
def test_a_graph_acts_as_the_policy_does(make, option):
    def history(device, **option):
        collector = Collector(make, actor(device), frames_per_batch=18, device=device, **option)
        first = collector.next()
        scaled(collector.policy, -2)
        return [first, collector.next()]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The policy")
        assert_all_match(history(DEVICE, **option), history(CPU))


@pytest.mark.cuda
@pytest.mark.parametrize("option", GRAPHS.values(), ids=GRAPHS)
def test_a_graph_follows_random_frames(option):
    _, *later = collect(Fleet, actor(DEVICE), 3, device=DEVICE, init_random_frames=12, **option)
    for batch in later:
        torch.testing.assert_close(
            batch["action"], actor(DEVICE)(batch.select("observation"))["action"].detach()
        )


@pytest.mark.cuda
@pytest.mark.parametrize("option", GRAPHS.values(), ids=GRAPHS)
def test_a_graph_runs_beside_a_learner(option):
    written = []
    options = {
        "frames_per_batch": 12,
        "total_frames": 48,
        "replay_buffer": SimpleNamespace(extend=written.append),
    }
    collector = Collector(Fleet, actor(DEVICE), device=DEVICE, **options, **option)
    collector.start()
    while collector.is_running():
        assert torch.ones(8, device=DEVICE).sum().item() == 8
    collector.shutdown()
    assert_all_match(written, collect(Fleet, actor(), 4))


@pytest.mark.cuda
def test_a_compiled_policy_acts_as_the_policy_does():
    batches = collect(
        WORLDS["simulator"], actor(DEVICE), device=DEVICE, compile_policy={"backend": "aot_eager"}
    )
    assert_all_match(batches, collect(WORLDS["simulator"], actor()))


def test_a_thread_is_given_the_gpu_of_its_caller(monkeypatch):
    chosen = []
    monkeypatch.setattr("rlrs.collectors._base.current_gpu", lambda: 3)
    monkeypatch.setattr("rlrs.envs._processes.when_cuda_starts", lambda function: function())
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda at: chosen.append((at, threading.current_thread().name))
    )
    buffer = SimpleNamespace(extend=lambda batch: None)
    collector = Collector(pendulum, frames_per_batch=1, total_frames=1, replay_buffer=buffer)
    collector.start()
    collector.shutdown()
    assert chosen == [(3, "rlrs collector")]
    assert current_gpu() == 0
    assert IS_CUDA or not torch.cuda.is_initialized()


@pytest.mark.cuda
@two_gpus
def test_a_second_gpu_is_waited_for_and_graphed():
    second = torch.device("cuda", 1)
    batches = collect(Fleet, actor(second), device=second, storing_device="cpu", cudagraph_policy=True)
    assert_all_match(batches, collect(Fleet, actor()), CPU)


@pytest.mark.cuda
@two_gpus
def test_a_worker_is_given_the_gpu_of_its_caller():
    with torch.cuda.device(1):
        collector = AsyncCollector(lambda: Fleet("cuda"), actor(), frames_per_batch=12, total_frames=24)
    try:
        assert_all_match(list(collector), collect(Fleet, actor()), torch.device("cuda", 1))
    finally:
        collector.shutdown()
