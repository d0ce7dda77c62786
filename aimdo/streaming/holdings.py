"""What a model takes up outside itself, and how each part is given back when a weight or the model goes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aimdo.storage.copies import HostCopy
    from aimdo.streaming.model import PagedModel
    from aimdo.streaming.weight import Weight


class Holdings:
    """It outlives its model, and keeps neither that nor a weight alive. It stands for the model in the ledger."""

    def __init__(self, model: PagedModel) -> None:
        self._pager, self._streamer, self._shelf = model.pager, model.streamer, model.shelf
        self._model = weakref.ref(model)
        self._give_back: dict[object, Callable[[], None]] = {}  # by the identity of each weight
        self._uses_read_ring = False
        self._forget_steps = self._pager._guard.after_death(model, partial(self._pager._ledger.forget_model, self))

    def add(self, weight: Weight) -> None:
        guard, identity = self._pager._guard, weight.identity
        self._give_back[identity] = guard.after_death(weight, partial(self._remove, identity, weight.copy))
        with guard.changing():
            self._pager._weight_sizes.note(identity, weight.nbytes)
        self._streamer.store.add(weight.copy)

    def close(self) -> None:
        """Give everything back now. The books are changing."""
        for give_back in self._forget_steps, *list(self._give_back.values()):
            self._pager._guard.now_or_later(give_back)

    def _remove(self, identity: object, copy: HostCopy) -> None:
        """The books are changing. After an error this is called again."""
        pager, store, model = self._pager, self._streamer.store, self._model()
        self._uses_read_ring |= bool(copy.stored or copy.is_staged)
        pager._weight_sizes.forget(identity)
        store.ram.remove(copy)
        if layout := model.layout if model else None:
            layout.vacate(identity)
        self._streamer.ring.forget(identity)
        self._give_back.pop(identity, None)
        if self._uses_read_ring and not self._give_back:
            pager._leftovers.deferred.append(partial(store.release, self._shelf))
