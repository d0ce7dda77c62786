"""Room for needs that no policy may refuse: those of torch, a buffer, the ring, the budget and other programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from aimdo.errors import NoRoom, PolicyError
from aimdo.util.sizes import format_size

if TYPE_CHECKING:
    from aimdo.pager import Pager

T = TypeVar("T")


def settle(pager: Pager) -> None:
    """Get back within the budget and the headroom."""
    ledger = pager._ledger
    ledger.measure()
    if ledger.room < 0 and pager._resident_bytes() and pager._backend.can_evict():
        ledger.trim_unless_looping()
        pager._why = "another program took memory" if ledger.within_budget(0) else "the budget was exceeded"
        _evict(pager, lambda: -ledger.room)
        ledger.measure()


def make_room(pager: Pager, nbytes: int, take: Callable[[], T], user: str) -> T:
    """Free `nbytes` for `user`, and call `take`, which allocates them or raises `NoRoom`.

    torch's idle cache goes first, then weights, then the headroom, and last the ring.
    """
    with pager._lock:
        if pager._guard.is_changing or pager._closed:  # it is changing if a policy allocates
            return take()
        with pager._guard.changing():
            pager._why = f"{user} needed {format_size(nbytes)}"
            for _ in _ever_more_room(pager, nbytes):
                if pager._ledger.within_budget(nbytes):
                    try:
                        taken = take()
                    except NoRoom:
                        pager._ledger.note_refusal(nbytes)
                    else:
                        pager._ledger.note_taken(nbytes if user == "torch" else 0)
                        return taken
            raise NoRoom(
                f"cannot make room for {format_size(nbytes)} on {pager.device}: {pager._ledger.describe()}, "
                f"buffers {format_size(pager._buffer_bytes())}, weights "
                f"{format_size(pager._resident_bytes() + pager._staging.size)}. Lower the batch size, "
                f"or {'free some memory' if pager.budget is None else 'raise `budget`'}."
            )


def _ever_more_room(pager: Pager, nbytes: int) -> Iterator[None]:
    """Yield each time that an allocation of `nbytes` is worth trying."""
    ledger = pager._ledger
    ledger.measure()
    if not pager._backend.can_evict():  # that would spoil the graph that is being captured
        yield
        return
    if nbytes > (pager.budget or ledger.total):  # hopeless: spare the weights
        return
    if ledger.room < nbytes:
        ledger.trim_unless_looping()
    _evict(pager, lambda: nbytes - ledger.room)
    yield
    ledger.trim()
    yield
    # The driver has less than it reported. Evict more and more, whatever the figures say.
    extra = nbytes
    while before := pager._resident_bytes():
        _evict(pager, lambda goal=before - extra: pager._resident_bytes() - goal)  # type: ignore[misc]
        if pager._resident_bytes() == before:
            break
        yield
        extra *= 2
    if pager._backend.can_wait():
        pager._staging.drop()
        yield


def _evict(pager: Pager, shortfall: Callable[[], int]) -> None:
    """Evict for a need that no policy may refuse: its victims first, then any page that can go."""
    try:
        pager._referee.evict(shortfall)
    except PolicyError as error:
        pager._referee.overrule(error)
    pages = ((vbar, page) for vbar in pager._ranking.evictable() for page in vbar._evictable_pages())
    while shortfall() > 0 and (victim := next(pages, None)):
        victim[0]._unmap(victim[1])
