"""A policy as a list of torch's operators: plain data, which is played without the policy's code.

``torch.export`` is too slow to run at each save, and loading its files can run code that they hold.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlrs._capture._recorder import depends_on_values
from rlrs._torch import TorchDispatchMode, tree_leaves, tree_map
from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.envs._frames import Key, leaves
from rlrs.envs._policy_state import state_in
from rlrs.recipes._environments import interface, make_env
from rlrs.recipes._settings import EnvSettings, SettingsError

# A stored policy may call these, and the pointwise operators. Others can touch files or unchecked memory.
_ALLOWED = """
    alias as_strided cat clone constant_pad_nd copy detach expand flip gather index index_select lift_fresh
    permute repeat roll scatter select slice split split_with_sizes squeeze stack t transpose unbind unsqueeze
    view _to_copy _unsafe_view unsafe_split arange empty empty_like fill full full_like new_empty new_full
    new_ones new_zeros ones ones_like scalar_tensor zero zeros zeros_like bernoulli normal rand_like randn
    randn_like uniform all amax amin aminmax any argmax argmin cumsum linalg_vector_norm logsumexp max mean
    min prod sort std sum topk var addmm baddbmm bmm convolution dot embedding mm mv elu gelu glu hardswish
    hardtanh leaky_relu log_sigmoid_forward masked_fill _prelu_kernel _log_softmax _safe_softmax _softmax
    native_batch_norm native_group_norm native_layer_norm _weight_norm_interface _adaptive_avg_pool2d
    avg_pool2d max_pool2d_with_indices _scaled_dot_product_flash_attention_for_cpu floor_divide vdot
    cumprod eye index_put linspace logspace median tril triu
"""
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
# A policy is recorded on this many rows and on one more, which shows how each size follows the batch's.
_ROWS = 2


def _operator(name: str) -> Any:
    space, packet, overload = name.split(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    tags = getattr(found, "tags", None) if space == "aten" else None
    if tags is None or not (torch.Tag.pointwise in tags or packet.removesuffix("_") in _ALLOWED.split()):
        raise SettingsError(f"{name} is not among the operators that a saved policy may use.")
    return found


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the indices in Python, to check them."""
    if num_classes < 0:
        raise ValueError("it calls one_hot without num_classes, so that a shape depends on values")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist):
            raise ValueError("it hands a tensor to NumPy, or reads it in Python")
        return (_one_hot if func is nn.functional.one_hot else func)(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Notes each operator's name, arguments and results. A tensor there is ``{"tensor": name}``."""

    def __init__(self, given: dict[str, Tensor]) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.constants: dict[str, Tensor] = {}
        self._names = {tensor: name for name, tensor in given.items()}
        # The memory whose values depend on an observation or a weight.
        self._varying = {tensor.untyped_storage().data_ptr() for tensor in given.values()}

    def plain(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value not in self._names:
                self._names[value] = name = f"constant {len(self.constants)}"
                self.constants[name] = value.clone()
            return {"tensor": self._names[value]}
        if isinstance(value, (torch.device, *_ENUMS)):
            return {"torch": str(value).removeprefix("torch.") if isinstance(value, _ENUMS) else "device"}
        if not isinstance(value, (int, float, str, type(None))):
            raise ValueError(f"it passes {value!r} to an operator")
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func) == "aten._is_all_true.default":  # A distribution checks its arguments.
            return func(*args)
        inputs = tree_map(self.plain, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        read, written = (
            {each.untyped_storage().data_ptr() for each in tree_leaves(tree) if torch.is_tensor(each)}
            for tree in ((args, kwargs), result)
        )
        if read & self._varying:
            if isinstance(result, (int, float)):
                raise ValueError("it reads a tensor's value in Python, as `if` and .item() do")
            if depends_on_values(func, args, kwargs or {}):
                raise ValueError("a tensor's shape depends on values, as that of x[mask] does")
            self._varying |= written
        if written:
            names = [f"step {len(self.steps)} {index}" for index in range(len(tree_leaves(result)))]
            self._names |= zip(tree_leaves(result), names, strict=True)
            self.steps.append([str(func), inputs, names])
        return result


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Policies act as in an evaluation, any noise is always the same, and the run's own is left as it was."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.no_grad(), torch.random.fork_rng(gpus), set_exploration_type(ExplorationType.DETERMINISTIC):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(0)
        yield


def example(settings: EnvSettings) -> tuple[dict[str, Any], TensorDictBase]:
    """The environment's interface, and a few observations to record and compare a policy on."""
    with aside(), contextlib.closing(make_env(settings)) as env:
        env.set_seed(0)
        steps = env.rollout(16, break_when_any_done=False).exclude("next", *env.action_keys)
        return interface(env), steps.rename(None).to("cpu")


def _tensors(entries: Any) -> dict[Any, Tensor]:
    return {name: each for name, each in entries.items() if torch.is_tensor(each)}


def _outputs(policy: nn.Module, step: TensorDictBase) -> dict[Key, Tensor]:
    given = _tensors(leaves(step))
    return {key: each for key, each in leaves(policy(step)).items() if each is not given.get(key)}


def _remembering(observations: TensorDictBase, memory: dict[Key, Tensor]) -> TensorDictBase:
    """The observations, with something in each part of a recurrent policy's state."""
    step = observations.clone()
    for key, zeros in memory.items():
        values = torch.arange(len(step) * zeros.numel(), device=step.device).sin().abs()
        step.set(key, values.to(zeros.dtype).reshape(len(step), *zeros.shape))
    return step


def _recording(policy: nn.Module, step: TensorDictBase) -> tuple[Any, dict[str, Tensor]]:
    inputs = {f"input {key}": each for key, each in leaves(step).items()}
    weights = _tensors(policy.state_dict(keep_vars=True))
    recorder, addresses = _Recorder(weights | inputs), [each.data_ptr() for each in weights.values()]
    with aside(), _NoReads(), recorder:
        outputs = _outputs(policy, step)
    if [each.data_ptr() for each in _tensors(policy.state_dict()).values()] != addresses:
        raise ValueError("it assigns a new tensor to a buffer, rather than write into it with copy_")
    if nested := outputs.keys() - _tensors(outputs).keys():
        raise ValueError(f"it writes {nested.pop()!r}, which is no tensor")
    return [recorder.steps, tree_map(recorder.plain, outputs)], recorder.constants


def _resized(small: Any, large: Any, rows: Any) -> Any:
    return tree_map(lambda a, b: a + (b - a) * (rows - _ROWS) if type(a) is int else a, small, large)


class Operations(nn.Module):
    """The policy that ``record`` has described, with ``weights``. It takes a batch ``[rows]``."""

    def __init__(self, recorded: dict[str, Any], weights: dict[str, Any], device: Any) -> None:
        super().__init__()
        if {name: each.shape for name, each in _tensors(weights).items()} != recorded["shapes"]:
            raise ValueError("These are another network's weights.")
        self._programs, self._device = recorded["programs"], torch.device(device)
        self._operators = [_operator(name) for name, _, _ in self._programs[0][0]]
        weights, memory = _tensors(weights), recorded.get("memory", {})
        self._learned = recorded["learned"]
        self.learned = nn.ParameterList(weights[name].to(device, copy=True) for name in self._learned)
        others = {name: each for name, each in weights.items() if name not in self._learned}
        self._others, self._constants = [*others, *recorded["constants"]], list(recorded["constants"])
        for index, each in enumerate((others | recorded["constants"]).values()):
            self.register_buffer(f"other_{index}", each.to(device, copy=True), persistent=False)
        #: The shape and dtype of each part of one row's state. What follows it is written under "next".
        self.memory = {key: (zeros.shape, zeros.dtype) for key, zeros in memory.items()}

    def sized(self, rows: Any) -> Any:
        """The program for this many rows."""
        return _resized(self._programs[0], self._programs[1], rows)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs, rows = leaves(tensordict), len(tensordict)
        for key, (shape, dtype) in self.memory.items():
            if key not in inputs:
                inputs[key] = torch.zeros(rows, *shape, dtype=dtype, device=self._device)
        return tensordict.update(self.run(self.sized(rows), inputs))

    def run(self, program: Any, inputs: dict[Key, Tensor]) -> dict[Key, Tensor]:
        values = dict(zip(self._learned, self.learned, strict=True))
        values |= {name: getattr(self, f"other_{index}") for index, name in enumerate(self._others)}
        # An operator may write into a constant, which the policy made anew at each call.
        values |= {name: values[name].clone() for name in self._constants}
        values |= {f"input {key}": each for key, each in inputs.items()}

        def real(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(real, value)) if isinstance(value, (list, tuple)) else value
            if "tensor" in value:
                return values[value["tensor"]]
            return found if isinstance(found := vars(torch).get(value["torch"]), _ENUMS) else self._device

        steps, outputs = program
        for operator, (_, (args, kwargs), names) in zip(self._operators, steps, strict=True):
            result = operator(*real(args), **{name: real(each) for name, each in kwargs.items()})
            values |= zip(names, tree_leaves(result), strict=True)
        return {key: real(each) for key, each in outputs.items()}


def _is_close(old: Tensor, new: Tensor) -> bool:
    """Sums in another order round differently, and a feature near zero by as much as the large ones."""
    scale = float(old.abs().nan_to_num(0, 0).max()) if old.is_floating_point() and old.numel() else 1
    # The bound keeps a mask of huge negative logits from hiding every difference.
    return torch.allclose(old, new, 1e-4, 1e-5 * min(max(scale, 1), 1e3), equal_nan=True)


def agrees(recorded: dict[str, Any], policy: nn.Module, observations: TensorDictBase) -> bool:
    """Whether the recorded policy, given ``policy``'s weights, has its outputs for ``observations``."""
    operations, memory = (
        Operations(recorded, policy.state_dict(), observations.device),
        recorded.get("memory"),
    )
    players = operations, copy.deepcopy(policy)
    for step in (observations, *([_remembering(observations, memory)] if memory else [])):
        outputs = []
        for each in players:
            with aside():
                outputs.append(_outputs(each, step.clone()))
        old, new = outputs
        if not all(_is_close(old[key], new[key]) for key in old if key in new):
            return False
    return True


def record(policy: nn.Module, observations: TensorDictBase) -> dict[str, Any]:
    """What ``Operations`` takes; or, under ``"obstacle"``, why the policy is more than its operators."""
    try:
        acting = copy.deepcopy(policy)  # Acting may change a module.
        with aside():
            state = state_in(_tensors(_outputs(copy.deepcopy(policy), observations[:_ROWS].clone())))
        state = {key: each for key, each in state.items() if key not in observations}
        memory = {key: torch.zeros_like(each[0], device="cpu") for key, each in state.items()}
        small, constants = _recording(acting, _remembering(observations[:_ROWS], memory))
        # A later step also holds what the policy wrote before.
        later = _remembering(observations[-_ROWS - 1 :], memory)
        with aside():
            later = later.clone().update(_outputs(acting, later.clone())).update(later.clone())
        large, again = _recording(acting, later)
        recorded = {"programs": [small, large], "constants": constants, "memory": memory}
        recorded["shapes"] = {name: each.shape for name, each in _tensors(policy.state_dict()).items()}
        recorded["learned"] = [name for name, _ in policy.named_parameters()]
        is_alike = len(tree_leaves(small)) == len(tree_leaves(large))
        repeats = is_alike and _resized(small, large, _ROWS + 1) == large
        repeats = repeats and all(map(torch.equal, constants.values(), again.values()))
        with contextlib.suppress(RuntimeError, ValueError):  # Batch normalization takes no single row.
            repeats = repeats and agrees(recorded, policy, observations[:1])
        if not (repeats and agrees(recorded, policy, observations)):
            raise ValueError("it keeps a state that is not under 'next', or does something else at each call")
    except Exception as error:  # Whatever the policy is, its training goes on.
        return {"obstacle": str(error).partition("\n")[0].rstrip(".")}
    return recorded
