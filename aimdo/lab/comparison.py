"""`aimdo.compare`: simulate each policy at each budget."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from aimdo.lab.records import Row
from aimdo.lab.simulation import budget_bytes, simulate
from aimdo.lab.trace import Trace, finished
from aimdo.policy.naming import BUILT_IN, Named, name_of, resolve
from aimdo.util.display import Bar, Shown, Table, printable
from aimdo.util.sizes import Size, format_size, parse_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BUDGETS = ("75%", "50%", "25%")


@dataclass(repr=False)
class Comparison(Shown):
    """One row for each policy and budget. `pandas.DataFrame(comparison.rows)` makes a data frame of them."""

    rows: list[Row]
    _steps: int = 1

    def to_json(self) -> str:
        return json.dumps([row._asdict() for row in self.rows], indent=1) + "\n"

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(Row._fields)
        for policy, *figures in self.rows:
            name = printable(str(policy))
            is_formula = name.lstrip().startswith(("=", "+", "-", "@"))  # a spreadsheet would run it
            writer.writerow(["'" + name if is_formula else name, *figures])
        return text.getvalue()

    def plot(self) -> Figure:
        """Return a matplotlib figure of the time of a step against the budget, with the floor."""
        from aimdo.lab import plots

        return plots.step_times(self.rows, self._steps)

    def _table(self) -> Table:
        rows: list[list[str | Bar]] = [["policy", "budget", "seconds", "floor", "ratio", "uploaded", "hits"]]
        for row in self.rows:
            times = f"{row.seconds:.3f}", f"{row.floor_seconds:.3f}"
            ratio = f"{row.seconds / row.floor_seconds:.2f}" if row.floor_seconds else ""
            uploaded, hits = format_size(row.uploaded_bytes), f"{row.hit_ratio:.0%}"
            rows.append([row.policy, format_size(row.budget), *times, ratio, uploaded, hits])
        return Table("", rows)


def compare(
    trace: Trace | str | os.PathLike[str],
    policies: Named | Iterable[Named] | None = None,
    budgets: Size | Iterable[Size | None] | None = BUDGETS,
    *,
    executor: Executor | None = None,
    **options: Any,
) -> Comparison:
    """Simulate a trace under several policies and budgets.

    Args:
        policies: `None` is all that are built in.
        executor: Where the runs are made, such as a process pool, or a Dask client's `get_executor()`.
        options: Those of `simulate`.
    """
    if isinstance(policies, Mapping):
        raise TypeError("`policies` is a list, not a mapping. To label a policy, set its `name`.")
    trace = finished(trace)
    demand = Trace(models=trace.models, weights=trace.weights, events=trace.events, hardware=trace.hardware)
    named = list(BUILT_IN) if policies is None else _several(policies)
    names = _distinct([name_of(resolve(policy)) for policy in named])
    page_bytes = parse_size(options.get("page_size") or trace.hardware.page_size, "page_size")
    sizes = [budget_bytes(trace, budget, page_bytes) for budget in _several(budgets)]
    runs = [(policy, name, size) for size in sizes for policy, name in zip(named, names, strict=True)]
    if not runs:
        raise ValueError("there is nothing to compare. Give at least one policy and one budget.")
    steps = max(sum(event.kind == "begin" for event in trace.events), 1)
    run_all = map if executor is None else executor.map
    return Comparison(list(run_all(partial(_run, demand, options), *zip(*runs, strict=True))), steps)


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _distinct(names: list[str]) -> list[str]:
    """Number the names that occur more than once."""
    return [f"{x} #{names[: n + 1].count(x)}" if names.count(x) > 1 else x for n, x in enumerate(names)]


def _run(trace: Trace, options: dict[str, Any], policy: Named, name: str, budget: int) -> Row:
    result = simulate(trace, policy, budget, **options)
    return Row(name, *(getattr(result, figure) for figure in Row._fields[1:]))
