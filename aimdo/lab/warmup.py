"""A run-up that leaves the models much as the recording found them, under whatever policy and budget.

Programs repeat themselves, so the end of the trace stands for what came before its start. Then the models are
put in the order of priority that they had, which is the order in which the trace declares them.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from aimdo.lab.records import STEPS, USES, Event
from aimdo.lab.trace import Trace

_STEPS = 6
_STATE = ("memory", "set_watermark", "set_watermark_limit")


def warm_up(trace: Trace) -> list[Event]:
    warm = {number for number, model in enumerate(trace.models) if model.warm}
    if not warm:
        return []
    first = next((n for n, event in enumerate(trace.events) if event.kind not in _STATE), len(trace.events))
    work = [e for e in trace.events if e.kind == "memory" or (e.kind in USES + STEPS and _model(trace, e) in warm)]
    events = trace.events[:first] + _ending(work)
    resident = [number for number in sorted(warm) if not trace.models[number].absent]
    latest = {event.subject: position for position, event in enumerate(events) if event.kind == "end"}
    order = sorted(latest.keys() & set(resident), key=latest.__getitem__)
    ending = order[order.index(resident[0]) :] if resident and resident[0] in latest else []
    events += _visits(trace, resident[len(ending) if ending == resident[: len(ending)] else 0 :], work)
    return events + [Event("release", number) for number in sorted(warm) if trace.models[number].absent]


def _model(trace: Trace, event: Event) -> int:
    return trace.weights[event.subject].model if event.kind in USES else event.subject


def _ending(events: list[Event]) -> list[Event]:
    """The shortest that has enough steps of each model, repeated if it has too few."""
    total = Counter(event.subject for event in events if event.kind == "begin")
    if not total:
        return []
    wanted = Counter({model: min(steps, _STEPS) for model, steps in total.items()})
    start, depth, missing = len(events), 0, wanted.total()
    while start and (missing or depth > 0):
        start -= 1
        kind, model = events[start][:2]
        depth += (kind in ("end", "fail")) - (kind == "begin")
        if kind == "begin" and wanted[model]:
            wanted[model] -= 1
            missing -= 1
    laps = max(-(-_STEPS // total.total()), 2 if min(total.values()) == 1 else 1)
    return [event for event in events[:start] if event.kind == "memory"][-1:] + events[start:] * laps


def _visits(trace: Trace, models: list[int], events: list[Event]) -> list[Event]:
    """A step of each, with each use that the trace has of the model. If it has none, with each weight."""
    uses: defaultdict[int, dict[object, Event]] = defaultdict(dict)
    for event in events if models else ():
        if event.kind in USES:
            uses[_model(trace, event)][event[1:4]] = event
    whole = defaultdict(list)
    for number, weight in enumerate(trace.weights):
        whole[weight.model].append(Event("use", number, 0, weight.nbytes))
    visits = []
    for model in models:
        step = uses[model].values() or whole[model]
        visits += [Event("prioritize", model), Event("begin", model), *step, Event("end", model)]
    return visits
