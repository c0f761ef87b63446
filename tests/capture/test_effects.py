"""Each call has the effect of one eager call: on tensors, gradients, arguments and what it returns."""

import collections
import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch import nn
from torch.distributions import Categorical, Normal

import rlrs
from tests.capture.twins import CALLS, both, close, data, network, refused, replayed, snapshot


@pytest.mark.parametrize("clearing", ["none", "zeros", "after", "every third", "never", "outside"])
def test_gradients_are_as_each_call_leaves_them(clearing):
    def program(wrap):
        net = network()
        optimizer = torch.optim.SGD(net.parameters(), 0.05)

        @wrap
        def update(x, clears):
            if clears and clearing in ("none", "zeros", "every third"):
                optimizer.zero_grad(set_to_none=clearing != "zeros")
            net(x).square().mean().backward()
            optimizer.step()
            if clearing == "after":
                optimizer.zero_grad()

        for i in range(2 * CALLS):
            if clearing == "outside" and i % 3 == 0:
                optimizer.zero_grad()
            update(data(i), clearing != "every third" or i % 3 == 0)
            yield snapshot(net)

    replayed(program)


@pytest.mark.parametrize(
    "keep",
    [lambda grad: grad, torch.Tensor.detach, lambda grad: grad[0], torch.Tensor.numpy, torch.from_dlpack],
    ids=["itself", "detached", "a view", "NumPy", "DLPack"],
)
def test_a_gradient_that_is_kept_is_not_changed_by_later_calls(keep):
    def program(wrap):
        net = network()

        @wrap
        def update(x):
            net.zero_grad()
            net(x).sum().backward()

        kept = []
        for i in range(CALLS):
            update(data(i))
            if i % 3 == 0:
                kept.append(keep(net[0].weight.grad))
        return kept

    replayed(program)


def test_a_gradient_that_was_shared_with_another_process_is_not_written_again():
    weight = nn.Parameter(torch.ones(4))

    @rlrs.capture(strict=True)
    def update(x):
        weight.grad = None
        (weight * x).sum().backward()

    for i in range(CALLS):
        update(data(i))
        assert not weight.grad.is_shared()
        weight.grad.share_memory_()
    assert update.report().replays > CALLS // 2


def test_a_gradient_that_is_moved_or_replaced_outside_is_given_afresh():
    def program(wrap):
        first, second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

        @wrap
        def update(x):
            first.grad = None
            (first * x).sum().backward()

        for i in range(2 * CALLS):
            update(data(i))
            yield first.grad.clone(), None if second.grad is None else second.grad.clone()
            if i % 5 == 0:
                second.grad, first.grad = first.grad, torch.zeros(4)
            elif i % 7 == 0:
                first.grad.data = torch.full((4,), 7.0)

    replayed(program)


def test_an_argument_gets_its_gradient():
    def program(wrap):
        net = network().requires_grad_(False)
        saliency = wrap(lambda x: net(x).sum().backward())
        x = data(0).requires_grad_()
        for i in range(2 * CALLS):
            x = x if i % 2 else data(i).requires_grad_()
            saliency(x)
            yield x.grad.clone()

    replayed(program)


@pytest.mark.parametrize("form", ["plain", "foreach", "fused"])
def test_version_counters_move_as_they_do_eagerly(form):
    def program(wrap):
        net, total = network(), torch.zeros(6, 4)
        optimizer = torch.optim.Adam(net.parameters(), **{} if form == "plain" else {form: True})

        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).sum().backward()
            optimizer.step()
            total[1:].add_(x[1:]).mul_(0.5)
            x.relu_()
            net[2].bias.data.mul_(0.9)

        for i in range(CALLS):
            update(x := data(i))
            yield [each._version for each in (x, total, *net.parameters())], x, total.clone()

    replayed(program)


def test_a_backward_that_needs_a_tensor_which_a_replay_changed_raises():
    weight = nn.Parameter(torch.ones(3))
    shrink = rlrs.capture(torch.no_grad()(lambda: weight.mul_(0.5).sum()), strict=True)
    shrink(), shrink()
    pending = weight.square().sum()
    shrink()
    assert shrink.report().replays == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_random_draws_are_those_of_eager_calls_under_one_seed():
    def program(wrap):
        net = network(nn.Dropout(0.5))

        @wrap
        @torch.no_grad()
        def act(x):
            out = net(x)
            return (
                Normal(out, 1.0).sample(),
                Categorical(logits=out).sample(),
                torch.rand(3),
                torch.randperm(5),
            )

        drawn = [act(data(0)) for _ in range(CALLS)]
        assert len({tuple(each[2].tolist()) for each in drawn}) == CALLS
        torch.manual_seed(5)
        return drawn, act(data(0)), torch.rand(1)

    assert replayed(program).in_torch == {}


@pytest.mark.parametrize("fault", ["NaN", "index"])
def test_an_error_is_the_eager_one_and_leaves_what_it_does_eagerly(fault):
    def program(wrap):
        net = network()
        optimizer = torch.optim.Adam(net.parameters(), 0.01)

        @wrap
        def update(x, index):
            optimizer.zero_grad()
            mean = net(x).gather(1, index)
            Normal(mean, 1.0).log_prob(x[:, :1]).sum().backward()
            optimizer.step()

        for i in range(CALLS):
            x, index = data(i), torch.zeros(6, 1, dtype=torch.int64)
            if i in (10, 11, 20):
                x[2, 1], index[3] = (torch.nan, 0) if fault == "NaN" else (0.0, 2)
                kind, words = (
                    (ValueError, "parameter loc") if fault == "NaN" else (RuntimeError, "out of bounds")
                )
                with pytest.raises(kind, match=words):
                    update(x, index)
            else:
                update(x, index)
            yield snapshot(net), [state["step"].clone() for state in optimizer.state.values()]

    replayed(program, at_least=10)


def test_an_error_after_a_change_keeps_that_change_and_makes_no_later_one():
    def program(wrap):
        before, after = torch.zeros(4), torch.zeros(4)

        @wrap
        def update(x):
            before.add_(1)
            Normal(x, 1.0)
            after.add_(1)

        for i in range(CALLS):
            if i == 12:
                with pytest.raises(ValueError, match="NaN|nan"):  # noqa: RUF043
                    update(torch.full((4,), torch.nan))
            update(torch.zeros(4))
            yield before.clone(), after.clone(), before._version

    replayed(program)


def test_each_kind_of_arguments_has_its_own_recording():
    def program(wrap):
        @wrap
        def work(x, scale=1, *, options):
            y = x["a"] if isinstance(x, (dict, TensorDict)) else x
            y = y + x["b"] if isinstance(x, TensorDict) and "b" in x else y
            return (y * scale).sum(options["dim"]), 1 / (y * scale)[0]

        for i in range(8):
            x = data(i)
            kinds = [
                x,
                x[:3],
                x.double(),
                x.t(),
                (x * 9).long(),
                {"a": x},
                TensorDict(a=x),
                TensorDict(a=x, b=-x),
            ]
            yield [work(each, options={"dim": 0}) for each in kinds]
            yield [work((x * 9).long(), scale, options={"dim": -1}) for scale in (1, 1.0, True, 0.0, -0.0)]

    assert replayed(program).recordings == 13


def test_past_the_limit_new_kinds_run_eagerly_and_old_ones_still_replay():
    def program(wrap):
        double = wrap(lambda x: x * 2)
        return [double(data(0, rows)) for rows in [*range(40), *[5] * 10]]

    refused(program, "more than 32 kinds")
    assert both(program)[0].replays >= 6


def test_arguments_that_share_memory_at_some_calls_only():
    def program(wrap):
        held = torch.zeros(8)

        @wrap
        def work(a, b):
            a.add_(b.flip(0)).mul_(0.5)
            held.mul_(0.9).add_(0.1)
            return a + b + held[:4]

        for i in range(CALLS):
            x = data(i).view(-1)
            for a, b in (
                (x[:4], x[4:8]),
                (x[:4], x[2:6]),
                (x[:4], x[1:5]),
                (held[:4], x[:4]),
                (y := x[8:12], y),
            ):
                yield work(a, b), x.clone(), held.clone()

    replayed(program)


def test_slices_of_one_tensor_share_a_recording_wherever_they_lie():
    def program(wrap):
        table, gap = data(0, 100), wrap(lambda a, b: a - b)
        return [gap(table[i : i + 5], table[2 * i + 1 : 2 * i + 6]) for i in range(CALLS)]

    assert replayed(program).recordings == 1


def test_an_argument_that_is_also_read_from_a_closure_is_not_confused_with_it():
    def program(wrap):
        held = data(100)
        gap = wrap(lambda x: x - 2 * held)
        return [gap(held if i < 6 or i % 5 == 0 else data(i)) for i in range(CALLS)]

    replayed(program)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    x: torch.Tensor


@tensorclass
class Rows:
    x: torch.Tensor


def test_results_keep_their_containers_and_belong_to_the_caller():
    @rlrs.capture(strict=True)
    def work(pair, record, rows):
        y = pair.first * pair.second[0] + record.x + rows.x
        td = TensorDict(y=y, inner={"row": y[:, 0]}, batch_size=[6], names=["time"])
        return (
            Pair(td, [y.t(), None, "text", 3]),
            y.max(0),
            Record(y + 1),
            Rows(y + 2, batch_size=[6]),
            pair.first,
        )

    inputs = [
        (Pair(data(i), [data(-i)]), Record(data(i + 50)), Rows(data(i), batch_size=[6])) for i in range(CALLS)
    ]
    results = [work(*each) for each in inputs]
    assert work.report().replays > CALLS // 2
    for (pair, record, rows), ((td, rest), largest, new, more, same) in zip(inputs, results, strict=True):
        y = pair.first * pair.second[0] + record.x + rows.x
        close(
            [td["y"], td["inner", "row"], rest[0], largest.values, new.x],
            [y, y[:, 0], y.t(), y.amax(0), y + 1],
        )
        close(more[2:].x, y[2:] + 2)
        assert (td.names, td["inner"].batch_size, rest[1:]) == (["time"], (6,), [None, "text", 3])
        assert same is pair.first
        td["y"].zero_()
        assert not rest[0].any()
        assert td[:2].to("cpu").lock_()["inner", "row"].shape == (2,)


def test_entries_that_the_function_sets_appear_in_its_arguments():
    def program(wrap):
        @wrap
        def work(batch, notes):
            batch["td_error"] = batch["x"].abs().sum(-1)
            batch["next", "value"] = batch["next", "x"] + 1
            batch["new", "x"] = batch.pop("x") * 2
            notes["mean"] = batch["td_error"].mean()
            return batch

        for i in range(CALLS):
            batch, notes = TensorDict(x=data(i), next={"x": data(-i)}, batch_size=[6]), {}
            assert work(batch, notes) is batch
            yield batch.to_dict(), notes

    replayed(program)


def test_a_loss_that_has_had_its_backward_can_be_returned_as_it_is():
    def program(wrap):
        net = network()

        @wrap
        def update(x):
            loss = net(x).square().mean()
            loss.backward()
            return loss

        return [update(data(i)).detach() for i in range(CALLS)]

    replayed(program)


def test_what_the_tape_lacks_runs_in_torch_and_is_reported():
    def program(wrap):
        net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 5))
        optimizer = torch.optim.Adam(net.parameters(), 0.01)

        @wrap
        def update(pixels):
            optimizer.zero_grad()
            with torch.no_grad():
                again = net(pixels / 255)
            (net(pixels / 255).sort().values[:, :2].sum() + again.sum()).backward()
            optimizer.step()

        for _ in range(CALLS):
            update(torch.randint(256, (2, 1, 6, 6), dtype=torch.uint8))
            yield snapshot(net)

    report = replayed(program)
    assert report.in_torch["aten.convolution"] == 1
    assert all(word in report for word in ("aten.sort", "matrix products", "µs a replay"))


def test_a_custom_operator_runs_at_every_replay():
    seen = []

    @torch.library.custom_op("rlrs_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        seen.append(x)
        return x + len(seen)

    work = rlrs.capture(lambda x: noted(x * 2) - 1, strict=True)
    close([work(data(i)) for i in range(CALLS)], [data(i) * 2 + i for i in range(CALLS)])
    close(seen, [data(i) * 2 for i in range(CALLS)])
    assert work.report().in_torch == {"rlrs_tests.noted": 1}


def test_a_custom_autograd_function_and_a_second_derivative_are_replayed():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def program(wrap):
        net = network()

        @wrap
        def update(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(Reversed.apply(net(x)).sum(), x, create_graph=True)
            slope.square().sum().backward()

        for i in range(CALLS):
            update(data(i))
        return snapshot(net)

    replayed(program)


def test_modes_of_torch_are_followed():
    def program(wrap):
        net = network().requires_grad_(False)
        work = wrap(lambda x: net(x) + torch.is_grad_enabled())
        for i in range(CALLS):
            for mode in (torch.enable_grad(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
                with mode:
                    yield (out := work(data(i))), out.is_inference()

    replayed(program)


def test_a_captured_function_can_call_another_and_be_a_method():
    class Agent:
        def __init__(self):
            self.weight = torch.randn(4)

        @rlrs.capture(strict=True)
        def inner(self, x):
            return x * self.weight

        @rlrs.capture(strict=True)
        def outer(self, x):
            return self.inner(x) + 1

    agents = Agent(), Agent()
    for i in range(CALLS):
        close([each.outer(data(i)) for each in agents], [data(i) * each.weight + 1 for each in agents])
    assert agents[0].outer.report().replays > CALLS


@rlrs.capture
def doubled(x):
    """Twice x."""
    return x * 2


def test_it_looks_like_its_function_and_can_be_copied():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    module = rlrs.capture(network().requires_grad_(False))
    for each in (doubled, module):
        results = [each(data(0)) for _ in range(4)]
        close([pickle.loads(pickle.dumps(each))(data(0)), copy.deepcopy(each)(data(0))], results[2:])


def test_a_function_that_is_dropped_frees_what_it_recorded():
    class Trainer:
        def __init__(self):
            self.weight = torch.ones(4)
            self.step = rlrs.capture(lambda x: x * self.weight)

    trainer = Trainer()
    for i in range(CALLS):
        trainer.step(data(i))
    weight = weakref.ref(trainer.weight)
    del trainer
    gc.collect()
    assert weight() is None


def test_bad_arguments_of_capture_are_refused():
    with pytest.raises(TypeError, match="takes a function, but got int"):
        rlrs.capture(3)
    with pytest.raises(TypeError, match="strict must be"):
        rlrs.capture(abs, strict="no")


def test_a_bad_batch_raises_as_it_does_eagerly_and_changes_nothing():
    net = network()
    optimizer = torch.optim.Adam(net.parameters())

    @rlrs.capture(strict=True)
    def update(batch):
        loss = net(batch["x"]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for i in range(10):
        update({"x": data(i)})
    before = snapshot(net)
    for bad, error in (
        ({}, KeyError),
        ({"x": torch.ones(6, 5)}, RuntimeError),
        ({"x": data(0).double()}, RuntimeError),
    ):
        for _ in range(40):
            with pytest.raises(error):
                update(bad)
    close(snapshot(net), before, rtol=0, atol=0)
    replays = update.report().replays
    update({"x": data(0)}), update({"x": data(0)})
    assert update.report().replays > replays


def test_other_devices_run_eagerly():
    work = rlrs.capture(lambda x: x * 2)
    with pytest.warns(rlrs.CaptureWarning, match="device"):
        assert all(work(torch.ones(3, device="meta")).is_meta for _ in range(5))
