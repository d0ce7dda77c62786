"""The default policy. Unlike the named ones, it may change between releases.

It is "spread" with seven changes.

1. Streamed bytes are spread evenly over time (`layout.py`). Unused weights go on top, where they claim no room.
2. A model whose steps use different weights keeps those used most of late, wherever they lie (`heat.py`).
3. A model that only *visits*, as a text encoder does between runs of a denoiser, does not displace the model
   that will run for longer. A visit is a turn (`call_history.py`) of one or two calls, like the model's last.
   It ranks below models that have since had turns twice as long.
4. The few weights that are far larger than the rest, or small, are the last to go (`layout.py`).
5. A model that waits for the link is compressed (`compression.py`).
6. Among models that are *served*, in short turns, a call displaces only those that are called less often.
7. Within a call, its weights stop trimming torch's cache once that stays smaller (`Budget.trim_for_weights`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from weakref import WeakKeyDictionary

from aimdo.policy.base import Victim
from aimdo.policy.compression import fewest_that_fit
from aimdo.policy.heat import Heat, Irregularity
from aimdo.policy.indexed import evictable_models, is_routed, steps_so_far, top_model, unswept_models
from aimdo.policy.layout import costly_first, even_over_time
from aimdo.policy.popularity import Popularity, Serving
from aimdo.policy.spread import SpreadPolicy
from aimdo.policy.view import Costs, ModelView, RegionView, View, WeightInfo
from aimdo.policy.watermark import sweep
from aimdo.util.call_history import CallHistory, ModelCalls

_LONGEST_VISIT = 2  # to displace a model costs two uploads: the visitor's, and the other's return


class _Usage(ModelCalls):
    def __init__(self) -> None:
        self.irregularity, self.popularity = Irregularity(), Popularity()
        self.heat: Heat | None = None  # once its steps are known to differ


class AutoPolicy(SpreadPolicy):
    name = "auto"
    small_pages = True

    @cached_property
    def _usage(self) -> WeakKeyDictionary[ModelView, _Usage]:
        return WeakKeyDictionary()

    @cached_property
    def _history(self) -> CallHistory:
        return CallHistory()

    @cached_property
    def _serving(self) -> Serving:
        return Serving()

    def __getstate__(self) -> dict[str, object]:
        """What it has learned is about live models, so a copy starts afresh."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_usage", "_history", "_serving")
        }

    def layout(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
        used = even_over_time(weights)
        others = super().layout([weight for weight in weights if not used or weight.first_use is None])
        return costly_first(used + others)

    def choose_compressed(self, weights: Sequence[WeightInfo], costs: Costs) -> list[WeightInfo]:
        return fewest_that_fit(weights, costs)

    def on_step(self, view: View, model: ModelView) -> None:
        usage = self._usage.get(model) or self._usage.setdefault(model, _Usage())
        self._history.count_call(usage)
        self._serving.count_call(usage.popularity, step=steps_so_far(view), begins_turn=usage.calls == 1)
        if not usage.heat and (is_routed(model) or usage.irregularity.step(view, model)):
            usage.heat = Heat(model)
        if usage.heat:
            usage.heat.next_step()

    def victims(self, view: View, nbytes: int) -> Iterator[Victim]:  # type: ignore[override]
        for model in self._giving_way(view, unswept_models):
            heat = self._heat(model)
            yield from heat.victims(view) if heat else sweep(model)

    def _giving_way(self, view: View, models: Callable[[View], Iterable[ModelView]]) -> Iterator[ModelView]:
        """Yield `models`, which come lowest priority first, in the order in which they give way."""
        if top := self._served(view):

            def share(model: ModelView) -> float:
                usage = self._usage.get(model)
                return self._serving.share(usage.popularity, is_running=usage is top) if usage else 0.0

            yield from sorted(models(view), key=share)
        else:
            stays = self._stays(view)
            yield from (model for staying in (False, True) for model in models(view) if stays(model) == staying)

    def _served(self, view: View) -> _Usage | None:
        """Return the usage of the model on top, if that is running, and is one of several that are served."""
        top = self._usage.get(first) if (first := top_model(view)) else None
        return top if top and self._history.has_turn(top) and self._serving.is_on else None

    def admit(self, view: View, region: RegionView) -> bool:
        if not (heat := self._heat(region.model)):
            return True
        missing = region.absent_bytes
        lacking = missing - self._room_for(view, region.model, enough=missing)
        return heat.displaces(view, region, lacking)

    def room_wanted(self, view: View, region: RegionView) -> int:
        return region.absent_bytes if self._heat(region.model) else super().room_wanted(view, region)

    def regrow(self, view: View, model: ModelView) -> int:
        return model.size if self._heat(model) else super().regrow(view, model)

    def _heat(self, model: ModelView) -> Heat | None:
        usage = self._usage.get(model)
        return usage.heat if usage else None

    def _below(self, view: View, model: ModelView) -> Iterator[ModelView]:
        if self._served(view):
            every = self._giving_way(view, lambda view: dict.fromkeys([*evictable_models(view), model]))
            yield from takewhile(lambda other: other is not model, every)
            return
        stays = self._stays(view)
        staying = stays(model)
        if staying:
            yield from (other for other in evictable_models(view) if not stays(other))
        yield from (other for other in evictable_models(view, below=model) if stays(other) == staying)

    def _stays(self, view: View) -> Callable[[ModelView], bool]:
        """Return the test for the models that rank above all others, because the one on top only visits."""
        first = top_model(view)
        top = self._usage.get(first) if first else None
        if not (top and self._history.has_turn(top) and top.calls <= top.previous_calls <= _LONGEST_VISIT):
            return lambda model: False

        def stays(model: ModelView) -> bool:
            usage = self._usage.get(model)
            return bool(usage and usage.turn > top.previous_turn and usage.calls >= 2 * top.previous_calls)

        return stays
