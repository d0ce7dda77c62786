"""What a pager decided, with the names to read it by. A trace has one, and so has the result of a simulation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from aimdo.lab.records import Decision, Model, Weight
from aimdo.util.display import Bar, Shown, no_such_weight, printable
from aimdo.util.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Stay(NamedTuple):
    """The time for which one page was mapped."""

    model: int
    offset: int
    nbytes: int
    start_us: float
    stop_us: float


def _indices(weight: Weight) -> list[str]:
    return [f"[{index}]" for index in range(weight.slice_bytes and weight.nbytes // weight.slice_bytes)]


@dataclass(repr=False, kw_only=True)
class History(Shown):
    models: list[Model] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    def why(self, name: str) -> str:
        """Why a weight was evicted or streamed. `name` is as in its model, or "model/name"."""
        base = name.rpartition("[")[0] if name.endswith("]") else name
        names = [{weight.name, f"{self.models[weight.model].name}/{weight.name}"} for weight in self.weights]
        found = [
            number
            for number, (each, weight) in enumerate(zip(names, self.weights, strict=True))
            if name in each or (base in each and name[len(base) :] in _indices(weight))
        ]
        if not found:
            raise no_such_weight(name, (weight.name for weight in self.weights))
        return "\n".join(
            printable(self._story(number, "" if name in names[number] else name[len(base) :])) for number in found
        )

    def plot(self, kind: str = "residency") -> Figure:
        """A matplotlib figure of "residency" or of "memory", over time."""
        from aimdo.lab import plots

        if kind not in ("residency", "memory"):
            raise ValueError(
                f"unknown picture {kind!r}. Choose 'residency' or 'memory', or for a result 'timeline'."
            )
        return plots.residency(self) if kind == "residency" else plots.memory(self, self._budget())

    def _story(self, number: int, index: str) -> str:
        weight = self.weights[number]
        own = [each for each in self.decisions if each.weight == number]
        own = [each for each in own if weight.part(each.offset, each.nbytes).endswith(index)]
        counts = Counter(each.kind for each in own)
        story = (
            f"{weight.name}{index} of {self.models[weight.model].name}: uploads {counts['upload']}, "
            f"evictions {counts['evict']}, streamed {counts['stream']} times."
        )
        if counts["evict"]:
            last = next(each for each in reversed(own) if each.kind == "evict")
            return f"{story} It was last evicted at {last.at_us / 1e3:.1f} ms, because {last.why}."
        return story + (" It was never evicted: the policy refused it a place." if counts["stream"] else "")

    def _budget(self) -> int:
        raise NotImplementedError

    def _end_us(self) -> float:
        return max((each.at_us + each.lasts_us for each in self.decisions), default=0.0)

    def _stays(self) -> Iterator[Stay]:
        mapped: dict[int, dict[int, Decision]] = {}
        for each in self.decisions:
            if each.kind == "map":
                mapped.setdefault(each.model, {})[each.offset] = each
            elif each.kind == "unmap":
                pages = mapped.get(each.model, {})
                for offset in [each.offset] if each.nbytes else list(pages):  # no size: the model is gone
                    if page := pages.pop(offset, None):
                        yield Stay(page.model, offset, page.nbytes, page.at_us, each.at_us)
        end = self._end_us()
        for pages in mapped.values():
            yield from (Stay(page.model, page.offset, page.nbytes, page.at_us, end) for page in pages.values())

    def _sizes(self) -> list[int]:
        """Of each model."""
        totals = [0] * len(self.models)
        for weight in self.weights:
            totals[weight.model] += weight.nbytes
        return [model.size or total for model, total in zip(self.models, totals, strict=True)]

    def _by_model(self) -> list[list[str | Bar]]:
        totals: Counter[tuple[int, str]] = Counter()
        for each in self.decisions:
            totals[each.model, each.kind] += each.nbytes
        end = self._end_us()
        last: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for stay in self._stays():
            if stay.stop_us == end:
                last[stay.model].append((stay.offset, stay.nbytes))
        rows: list[list[str | Bar]] = [["model", "size", "resident at the end", "uploaded", "streamed", "evicted"]]
        for number, (model, size) in enumerate(zip(self.models, self._sizes(), strict=True)):
            bar = Bar.of(last[number], size)
            figures = (format_size(totals[number, kind]) for kind in ("upload", "stream", "evict"))
            rows.append([model.name, format_size(size), bar, *figures])
        return rows
