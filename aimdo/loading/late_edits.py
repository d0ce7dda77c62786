"""Repeat the edits that the `_init_weights` of a transformers model makes to weights that are loaded already.

It should leave them alone, but some zero a row or scale a matrix, and the library's model then has those values.
aimdo runs it while the weights are on the meta device. So the writes are recorded, and made after the load.
"""

import inspect
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from aimdo.loading.modes import LocalDispatchMode
from aimdo.models.internals import schema_of, storage_id


class _Edit(NamedTuple):
    name: str
    view: Tensor  # the part of the weight, on the meta device
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LateEdits(LocalDispatchMode):
    """Records the writes to those tensors of `model` that are marked as loaded. Random ones are left out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._edits: list[_Edit] = []
        self._names = {storage_id(x): name for name, x in _tensors(model).items() if _is_marked(x)}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_edit = schema_of(func).is_mutable and args and isinstance(args[0], Tensor)
        if is_edit and (name := self._names.get(storage_id(args[0]))):
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            has_values = not any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves((args[1:], kwargs)))
            if has_values and not is_random and not _is_skipped(args[0]):
                self._edits.append(_Edit(name, args[0].detach(), func, args[1:], kwargs))
        return func(*args, **kwargs)

    def apply(self) -> None:
        """Make the recorded writes. One that changes nothing is skipped, so the weight stays in its files."""
        weights = _tensors(self._model) if self._edits else {}
        with torch.no_grad():
            for name, view, operation, args, kwargs in self._edits:
                offset = weights[name].storage_offset() + view.storage_offset()
                part = weights[name].as_strided(view.shape, view.stride(), offset)
                before = part.clone().cpu()
                if not torch.equal(after := operation(before.clone(), *args, **kwargs), before):
                    part.copy_(after)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _is_marked(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _is_skipped(tensor: Tensor) -> bool:
    """Return whether transformers would skip this write. Its `torch.nn.init` skips marked tensors, not views."""
    frames = traceback.walk_stack(inspect.currentframe())
    return _is_marked(tensor) and any(frame.f_globals is vars(nn.init) for frame, _ in frames)
