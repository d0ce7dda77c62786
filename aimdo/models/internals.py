"""The private parts of torch's tensors, operators and modules that aimdo needs, under plain names."""

# ruff: noqa: SLF001  (each name below says why no public call serves)

import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C import (  # type: ignore[attr-defined]
    DispatchKey,
    _are_functorch_transforms_active,
    _current_autograd_node,
    _current_graph_task_id,
    _disabled_torch_function_impl,
    _DisableTorchDispatch,
    _has_storage,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _set_conj,
    _set_neg,
    _set_throw_on_mutable_data_ptr,
    _storage_address,
    _storage_Use_Count,
    _swap_tensor_impl,
)
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

F = TypeVar("F", bound=Callable[..., Any])

# These have no public form. They are not wrapped, because dispatch calls some of them for every operation.
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
make_subclass: Callable[..., Any] = Tensor._make_subclass
without_torch_dispatch = _DisableTorchDispatch
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_function_modes = torch._C.DisableTorchFunction
no_torch_function = _disabled_torch_function_impl
is_autocast_on = _is_any_autocast_enabled
is_dynamo_active = get_eval_frame_callback  # in the eager code between two graphs, too
backward_node = _current_autograd_node
next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
storage_users = _storage_Use_Count  # of a `storage_id`
set_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]  # `set_` would count as an edit
MODULE_CALL = nn.Module._call_impl.__code__  # its frame spans a module's hooks and its `forward`
backward_pass_id = _current_graph_task_id  # it is negative outside a backward pass
has_storage = _has_storage
storage_id = _storage_address  # unlike `data_ptr()`, this tells storages apart even if they have no memory
swap_tensor_impl = _swap_tensor_impl  # `torch.utils.swap_tensors` refuses a tensor that anything refers to
to_copy, grouped_mm = torch.ops.aten._to_copy, torch.ops.aten._grouped_mm
can_assign_data = torch.ops.aten._has_compatible_shallow_copy_type.default
# These are looked up at each use. If a newer torch lacks one, `offload` must say so before it changes the model.
_NEEDED_LATER = (
    *(forward_ad._current_level, torch.autograd.Variable._execution_engine.queue_callback, Tensor._version),
    *(torch._C._InferenceMode, torch._C._DisableFuncTorch, torch._C._construct_storage_from_data_pointer),
)


def has_function_mode() -> bool:
    """Return whether one is active, other than that of `torch.set_default_device`, which looks at no tensor."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def is_called_from(module: str | None = None, function: str | None = None) -> bool:
    """Return whether a module or a function is among the callers. The compiler does not say what it is doing."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(module == each.f_globals.get("__name__", "") or function == each.f_code.co_name for each in frames)


def has_dual_level() -> bool:
    """Return whether forward-mode autograd is on."""
    return forward_ad._current_level >= 0


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's own dict of parameters. Dynamo can take one from it without looking at the tensor."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's own dict of buffers. Unlike `register_buffer`, a change to it runs no hooks."""
    return module._buffers


def can_keep_tensors() -> bool:
    """Return whether autograd, a trace, a mode or a transform sees the tensors that operations are given."""
    return bool(
        torch.is_grad_enabled()
        or _is_tracing()
        or _len_torch_dispatch_stack()
        or (_len_torch_function_stack() and has_function_mode())
        or has_dual_level()
        or _are_functorch_transforms_active()
    )


def after_backward_pass(action: Callable[[], None]) -> None:
    """Have the backward pass that is running call `action` at its end. Hooks are only for tensors and nodes."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def function_nodes(output: Any, since: int) -> list[Any]:
    """Return the nodes of Python `Function`s behind an output, from that `next_node_number` on."""
    found: list[Any] = []
    seen = set()
    nodes = [leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen and node._sequence_nr() >= since:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            found += [node] if isinstance(node, torch.autograd.function.BackwardCFunction) else []
    return found


def breaks_graph(function: F) -> F:
    """Have dynamo end its graph at a call of `function`. `torch.compiler.disable` would import the compiler."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def as_constant(function: F) -> F:
    """Have dynamo call `function` as it traces. The public decorator would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@as_constant
def must_be_one_graph() -> bool:
    """Return whether the code that dynamo is tracing was compiled with `fullgraph`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


def is_for_inductor() -> bool:
    """Return whether the code that dynamo is tracing goes to inductor."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return getattr(InstructionTranslator.current_tx().output.compiler_fn, "__name__", "") == "inductor"


def mark_static(tensor: Tensor) -> None:
    """Tell CUDA graphs that a tensor stays where it is, as `torch._dynamo.mark_static_address` does."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def set_flags(tensor: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    """Set a tensor's conjugate and negative bits in place, and return it. `conj()` would make a view."""
    _set_conj(tensor, is_conj)
    _set_neg(tensor, is_neg)
    return tensor


def forbid_data_pointer(tensor: Tensor, name: str) -> None:
    """Make C++ raise if it asks for a tensor's memory, as an extension may. It would get a null pointer."""
    _set_throw_on_mutable_data_ptr(tensor)
    if set_message := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        set_message(  # only GPU builds have this, which covers read-only pointers too
            storage_id(tensor),
            f"{name!r} is offloaded, and code that bypasses torch's dispatcher cannot read it. Pass a clone of "
            "it, or register that code with torch.library.",
        )


def as_parameter(tensor: Tensor) -> Tensor:
    """Make a parameter of a tensor. A subclass is only marked, because `nn.Parameter` would dispatch a detach."""
    if type(tensor) is Tensor:
        return nn.Parameter(tensor, requires_grad=False)
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def schema_of(func: Any) -> torch.FunctionSchema:
    """Return an operator's schema, which has no public accessor."""
    return cast(torch.FunctionSchema, func._schema)


def run_composite(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator's composite kernel in C++. `func.decompose` prefers one in Python, with other bits."""
    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert every parameter and buffer of a module. `to()` does that too, but takes no function."""
    module._apply(convert)
