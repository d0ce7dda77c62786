"""Which arguments an operator writes to. Its schema says so, except for those named here."""

import functools
from collections.abc import Sequence
from typing import Any

from aimdo.models.internals import schema_of

_STATISTICS = ("running_mean", "running_var")
_UPDATES_STATISTICS = ("training", "use_input_stats")  # an operator with neither argument always does
_ONLY_READS_STATISTICS = ("backward", "functional", "no_training", "no_update")


@functools.cache
def _positions(func: Any) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """Return the positions of what it always writes, of its running statistics, and of the flag to update them."""
    arguments, name = schema_of(func).arguments, func.overloadpacket.__name__
    positions = {each.name: index for index, each in enumerate(arguments)}
    always = {each.name: positions[each.name] for each in arguments if each.is_write}
    if func.namespace != "aten":  # torch.distributed and many extensions say it only in the name
        return always or (positions if name.endswith("_") else {}), {}, {}
    if any(word in name for word in _ONLY_READS_STATISTICS):
        return always, {}, {}
    statistics, flags = (
        {each: positions[each] for each in names if each in positions}
        for names in (_STATISTICS, _UPDATES_STATISTICS)
    )
    return always, statistics, flags


def written_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    always, statistics, flags = _positions(func)
    if statistics and all(_values(flags, args, kwargs)):
        return _values(always | statistics, args, kwargs)
    return _values(always, args, kwargs) if always else []


def _values(positions: dict[str, int], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for name, index in positions.items()]
