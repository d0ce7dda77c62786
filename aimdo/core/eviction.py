"""Make room for needs that no policy may refuse: torch, a buffer, the ring, the budget and other programs."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from aimdo.core.ranking import Ranking
from aimdo.core.staging import Staging
from aimdo.errors import NoRoom
from aimdo.util.sizes import format_size

T = TypeVar("T")
Shortfall = Callable[[], int]
"""Gives the bytes that are still needed."""


class Evictor:
    def __init__(self, ranking: Ranking, staging: Staging, ask_policy: Callable[[Shortfall, str], None]) -> None:
        """`ask_policy` evicts the policy's victims, for the cause that it is given."""
        self._services = services = ranking.services
        self._budget, self._backend = services.budget, services.backend
        self._ranking, self._staging, self._ask_policy = ranking, staging, ask_policy

    def shrink_to_fit(self) -> None:
        """Get back within the budget and the headroom. The caller is within a change."""
        budget = self._budget
        budget.measure()
        if budget.room < 0 and budget.weights.nbytes and self._backend.can_evict():
            budget.trim_unless_looping()
            cause = "another program took memory" if budget.allows(0) else "the budget was exceeded"
            self._evict(lambda: -budget.room, cause)
            budget.measure()

    def make_room(self, nbytes: int, take: Callable[[], T], user: str) -> T:
        """Free `nbytes` for `user`, and call `take`, which allocates them or raises `NoRoom`.

        torch's idle cache goes first, then weights, then the headroom, and last the ring.
        """
        services, budget = self._services, self._budget
        with services.mutex:
            if services.lock.is_changing or services.closed:  # it is changing if a policy allocates
                return take()
            with services.lock.changing():
                for _ in self._free_more_and_more(nbytes, f"{user} needed {format_size(nbytes)}"):
                    if budget.allows(nbytes):
                        try:
                            taken = take()
                        except NoRoom:
                            budget.note_refusal(nbytes)
                        else:
                            budget.note_taken(nbytes if user == "torch" else 0)
                            return taken
                raise NoRoom(self._explain(nbytes))

    def _explain(self, nbytes: int) -> str:
        budget = self._budget
        obstacle = "" if self._backend.can_evict() else " No weight can be evicted during a CUDA graph's capture."
        return (
            f"cannot make room for {format_size(nbytes)} on {self._services.name}: {budget.describe()}.{obstacle} "
            f"Lower the batch size, or {'free some memory' if budget.limit is None else 'raise `budget`'}."
        )

    def _free_more_and_more(self, nbytes: int, cause: str) -> Iterator[None]:
        """Yield each time that an allocation of `nbytes` is worth trying."""
        budget, weights = self._budget, self._budget.weights
        budget.measure()
        if not self._backend.can_evict():  # that would spoil the graph that is being captured
            yield
            return
        if nbytes > (budget.limit or budget.total):  # it can never fit, so spare the weights
            return
        if budget.room < nbytes:
            budget.trim_unless_looping()
        wanted = nbytes + (budget.slack if budget.room < nbytes else 0)
        self._evict(lambda: wanted - budget.room, cause)
        yield
        budget.trim()
        yield
        # The driver has less than it reported. Evict more and more, whatever the figures say.
        extra = nbytes
        while before := weights.nbytes:
            self._evict(lambda goal=before - extra: weights.nbytes - goal, cause)  # type: ignore[misc]
            if weights.nbytes == before:
                break
            yield
            extra *= 2
        if self._backend.can_wait():
            self._staging.release_if_idle()
            yield

    def _evict(self, shortfall: Shortfall, cause: str) -> None:
        """Evict the policy's victims first, and then any page that can go."""
        self._ask_policy(shortfall, cause)
        pages = ((each.table, page) for each in self._ranking.evictable() for page in each.evictable_pages())
        while shortfall() > 0 and (victim := next(pages, None)):
            victim[0].unmap(victim[1], cause)
