"""Single steps and sequences agree with torch's layers in a plain loop, and with TorchRL."""

import threading

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn

from rlrs import modules
from rlrs.envs import Compose, InitTracker, TensorDictPrimer
from rlrs.modules import GRUModule, LSTMModule, recurrent_mode, set_recurrent_mode

from .plain import KINDS, actor, close, core, critic, layers_of, unrolled

LAYERS = [
    ("lstm", {}),
    ("gru", {}),
    ("lstm", {"num_layers": 2, "proj_size": 3}),
    ("gru", {"num_layers": 3, "bias": False}),
]
every_kind = pytest.mark.parametrize("kind", KINDS)


def sequences(module, *shape, starts=0.3, stored=True):
    steps = TensorDict(
        observation=torch.randn(*shape, 2), is_init=torch.rand(*shape, 1) < starts, batch_size=shape
    )
    if stored:
        steps.update(module.make_tensordict_primer().primers.rand(shape))
    return steps


def over(module, steps):
    with set_recurrent_mode(True):
        return module(steps.copy())


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), LAYERS)
@pytest.mark.parametrize("way", ["fused", "python", "hooked"])
def test_sequences_have_the_values_and_gradients_of_a_loop(kind, options, way):
    module = core(kind, python_based=way != "fused", **options)
    if way == "hooked":
        layers_of(module).register_forward_pre_hook(lambda rnn, inputs: (2 * inputs[0], inputs[1]))
    for shape, starts, stored in [
        ((9,), 0.3, True),
        ((3, 5), 0, False),
        ((2, 2, 4), 0.4, True),
        ((2, 1), 1, True),
    ]:
        steps = sequences(module, *shape, starts=starts, stored=stored)
        rows = steps.reshape(-1, shape[-1])
        expected, _, states = unrolled(module, rows)
        got = over(module, steps).reshape(rows.shape)
        ends = torch.cat([rows["is_init"][:, 1:], torch.ones(len(rows), 1, 1, dtype=torch.bool)], 1)
        pairs = (got["features"], got["next", "h"]), (expected, states * ends[..., None])
        close(*pairs)
        close(*(torch.autograd.grad(y.sin().sum() + h.sum(), [*module.parameters()]) for y, h in pairs))


@every_kind
def test_flat_slices_of_one_length_do_not_mix(kind):
    module = core(kind)
    steps = sequences(module, 3, 4, starts=0)
    steps["is_init"][:, 0] = True
    close(over(module, steps.reshape(-1))["features"], unrolled(module, steps)[0].flatten(0, 1))


@every_kind
@pytest.mark.parametrize("agents", [(), (3,)])
def test_steps_from_any_state_give_a_sequence_that_agrees_with_them(kind, agents):
    module, steps = core(kind, num_layers=2), []
    state = module.make_tensordict_primer().primers.rand((2, *agents)).to_dict()
    for t in range(8):
        flags = torch.tensor([[t % 3 == 0], [t == 5]])
        steps.append(
            module(TensorDict(observation=torch.randn(2, *agents, 2), is_init=flags, **state, batch_size=[2]))
        )
        state = steps[-1]["next"].to_dict()
    steps = torch.stack(steps, 1)
    assert not steps["h"][steps["is_init"][..., 0]].any()
    close(over(module, steps)["features"], steps["features"])
    close(
        over(module, steps.transpose(0, 1).refine_names("time", None))["features"],
        steps["features"].transpose(0, 1),
    )
    if agents:
        one = steps.apply(lambda x: x if x.dtype == torch.bool else x[:, :, 1])
        close(unrolled(module, one.exclude("next"))[0], steps["features"][:, :, 1])


@every_kind
@pytest.mark.parametrize("mode", [False, True])
def test_it_has_torchrls_keys_weights_and_outputs(kind, mode):
    theirs = pytest.importorskip("torchrl.modules")
    options = {"input_size": 2, "hidden_size": 5, "num_layers": 2, "in_key": "observation", "out_key": "y"}
    ours, other = KINDS[kind](**options), getattr(theirs, KINDS[kind].__name__)(**options)
    ours.load_state_dict(other.state_dict())
    assert (ours.in_keys, ours.out_keys) == (other.in_keys, other.out_keys)
    primers = [each.make_tensordict_primer().primers.zero().to_dict() for each in (ours, other)]
    close(*primers)
    steps = sequences(ours, 3, 6)
    with set_recurrent_mode(mode), theirs.set_recurrent_mode(mode):
        close(*(each(steps.clone()).select(*ours.out_keys).to_dict() for each in (ours, other)))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_cells_equal_torchs_and_can_be_mapped(name):
    ours, theirs, x = getattr(modules, name)(3, 4), getattr(nn, name)(3, 4), torch.randn(5, 3)
    ours.load_state_dict(theirs.state_dict())
    state = theirs(x)
    close([ours(x), ours(x, state), torch.vmap(ours)(x, state)], [state, *[theirs(x, state)] * 2])
    with pytest.raises(ValueError, match=r"needs a state of shape \[1, 4\]"):
        ours(x[:1], state)


@every_kind
def test_plain_layers_share_torchs_weights_and_give_its_values(kind):
    module, x = core(kind, num_layers=2), torch.randn(3, 4, 2)
    fused = layers_of(module)
    plain, state = layers_of(module.make_python_based()), fused(x)[1]
    assert isinstance(plain, getattr(modules, kind.upper()))
    assert all(one is other for one, other in zip(plain.parameters(), fused.parameters(), strict=True))
    again = layers_of(module.make_cudnn_based())
    assert type(again) is type(fused)
    close([plain(x), plain(x, state), again(x)], [fused(x), fused(x, state), fused(x)])


def test_sequences_can_be_mapped_and_called_with_tensors():
    module = core("gru")
    steps = sequences(module, 2, 3, 4)
    expected = over(module, steps)["features"]
    with set_recurrent_mode(True):
        close(torch.vmap(module)(steps.copy())["features"], expected)
        close(module(**steps.to_dict())[0], expected)


def test_dropout_is_between_layers_and_only_in_training():
    module = core(num_layers=2, dropout=0.5)
    step = sequences(module, 8, starts=0)
    first, second = (module(step.copy()) for _ in range(2))
    close(first["next", "h"][:, 0], second["next", "h"][:, 0])
    assert not torch.equal(first["features"], second["features"])
    close(module.eval()(step.copy())["features"], unrolled(module, step[:, None])[0][:, 0])


def test_the_mode_nests_decorates_and_belongs_to_its_thread():
    seen, module = [], core(default_recurrent_mode=True)
    with set_recurrent_mode("Recurrent"):
        thread = threading.Thread(target=lambda: seen.append(recurrent_mode()))
        thread.start()
        thread.join()
        seen += [set_recurrent_mode("sequential")(lambda: module.recurrent_mode)(), recurrent_mode()]
    assert [*seen, recurrent_mode(), module.recurrent_mode] == [None, False, True, None, True]
    with pytest.raises(ValueError, match="'sequences'"):
        set_recurrent_mode("sequences")


def test_primers_are_found_in_any_submodule():
    assert isinstance(modules.get_primers_from_module(actor()), TensorDictPrimer)
    both = modules.get_primers_from_module(TensorDictSequential(actor(), critic("gru")))
    assert isinstance(both, Compose)
    assert [list(each.primers) for each in both] == [["h", "c"], ["critic_h"]]
    assert [type(each) for each in modules.get_env_transforms_from_module(actor())] == [
        InitTracker,
        TensorDictPrimer,
    ]
    with pytest.warns(UserWarning, match="Nothing in this Linear"):
        assert modules.get_primers_from_module(nn.Linear(1, 1)) is None
    in_place = GRUModule(2, 5, in_keys=["x", "h"], out_keys=["y", "h"])
    with pytest.raises(RuntimeError, match="under"):
        modules.get_primers_from_module(in_place)
    with pytest.warns(UserWarning, match="gave no primer"):
        assert modules.get_primers_from_module(in_place, warn=False, strict=False) is None


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"bidirectional": True}, NotImplementedError, "bidirectional"),
        ({"recurrent_backend": "triton"}, NotImplementedError, "recurrent_backend"),
        ({"recurrent_recompute": "full"}, NotImplementedError, "recurrent_recompute"),
        ({"batch_first": False}, ValueError, "batch_first"),
        ({"hidden_size": None}, TypeError, "hidden_size"),
        ({"lstm": nn.LSTM(2, 5, batch_first=True)}, ValueError, "not both"),
        ({"in_keys": ["x", "h", "c"]}, ValueError, "exactly one"),
        ({"in_key": None, "in_keys": ["x", "h"]}, ValueError, "in_keys must be"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        LSTMModule(**{"input_size": 2, "hidden_size": 5, "in_key": "x", "out_key": "y"} | options)


def test_bad_steps_are_named():
    module = core()
    steps = sequences(module, 3)
    with pytest.raises(KeyError, match="InitTracker"):
        module(steps.exclude("is_init"))
    with pytest.raises(KeyError, match="'c'"):
        module(steps.exclude("c"))
    with pytest.raises(ValueError, match=r"needs \[3, 1, 5\]"):
        module(steps.copy().set("h", torch.zeros(3, 5)))
    with pytest.raises(ValueError, match="last dimension of 2"):
        module(steps.copy().set("observation", torch.zeros(3, 4)))
    with pytest.raises(ValueError, match="time dimension"):
        over(module, steps[0])
