"""What a live pager and its VBARs show of themselves."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from aimdo.util.display import Bar, Table, no_such_weight, printable
from aimdo.util.sizes import format_size

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.region import Region
    from aimdo.vbar import VBAR

_MOST_ROWS = 40


def of_pager(pager: Pager) -> Table:
    rows: list[list[str | Bar]] = [["model", "size", "resident, by address", "watermark"]]
    with pager._lock:
        for vbar in pager.vbars:
            size = vbar._allocated
            pages = [(page * vbar.page_size, vbar.page_size) for page in vbar._addresses.mapped_pages()]
            rows.append(
                [vbar.name, format_size(size), Bar.of(pages, size), format_size(min(vbar.watermark, size))]
            )
        budget = "no budget" if pager.budget is None else f"a budget of {format_size(pager.budget)}"
        sizes = {
            "weights": pager._resident_bytes(),
            "ring": pager._staging.size,
            "torch": pager._ledger.torch.held,
            "buffers": pager._buffer_bytes(),
            "uploaded so far": pager._counters.uploaded_bytes,
        }
    title = (
        f"{pager.device}, closed" if pager._closed else f"{pager.device}, with {budget} and {pager._referee.name}"
    )
    return Table(title, rows, ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items()))


def of_vbar(vbar: VBAR) -> Table:
    """A row for each layer, or for each group of layers if there are too many."""
    with vbar._pager._lock:
        regions = [(region.name, region.nbytes, region._resident) for region in vbar._regions]
        title = f"{vbar.name}: {format_size(vbar.resident_bytes)} of {format_size(vbar.size)} resident"
    regions.sort(key=lambda region: [part.zfill(12) for part in re.findall(r"\d+|\D+", region[0])])
    paths = [_of_weight(name).split(".") for name, _, _ in regions]
    depth = max(map(len, paths), default=1)
    while depth > 1 and len({tuple(path[:depth]) for path in paths}) > _MOST_ROWS:
        depth -= 1
    if len({tuple(path[:depth]) for path in paths}) < min(len(paths), _MOST_ROWS // 8):
        depth += 1  # a deep stack of layers: its first ones say more than one row for all
    groups: dict[str, list[tuple[int, bool]]] = {}
    for path, (_, nbytes, resident) in zip(paths, regions, strict=True):
        groups.setdefault(".".join(path[:depth]), []).append((nbytes, resident))
    rows: list[list[str | Bar]] = [["layer", "size", "resident"]]
    for name, members in list(groups.items())[: 4 * _MOST_ROWS]:
        spans, size = [], 0
        for nbytes, resident in members:
            spans += [(size, nbytes)] if resident else []
            size += nbytes
        rows.append([name, format_size(size), Bar.of(spans, size)])
    left_out = len(groups) + 1 - len(rows)
    return Table(title, rows, f"and {left_out} more" if left_out else "")


def why(pager: Pager, name: str) -> str:
    with pager._lock:
        regions = [region for vbar in pager.vbars for region in vbar._regions]
        found = [region for region in regions if name in _names(region)]
        if not found:
            raise no_such_weight(name, (region.name for region in regions))
        return "\n".join(printable(f"{each.name} of {each._vbar.name} {_state(each)}.") for each in found)


def _of_weight(name: str) -> str:
    """Without the number of a slice."""
    return re.sub(r"(?<=.)\[\d+\]$", "", name)


def _names(region: Region) -> set[str]:
    own = {region.name, _of_weight(region.name)}
    return own | {f"{region._vbar.name}/{name}" for name in own}


def _state(region: Region) -> str:
    if region._resident:
        return "is resident"
    if region._signature:
        return "was let go by the policy, but shares its pages with weights that stay"
    budget, page_size = region._pager.budget, region._vbar.page_size
    if budget is not None and budget < page_size:
        return f"cannot be resident: a page takes {format_size(page_size)}, more than `budget`. Lower `page_size`"
    watermark = f"lies above the watermark, which is at {format_size(region._vbar.watermark)}"
    if region._evicted_because:
        return f"was evicted because {region._evicted_because}" + f". It {watermark}" * region._above_watermark()
    if region._above_watermark():
        return f"was never resident: it {watermark}"
    return "was never resident: the policy refused it" if region._uses else "has not been used"
