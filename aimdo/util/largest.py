"""The largest of some sizes, whose owners come and go."""


class Largest:
    def __init__(self) -> None:
        self._sizes: dict[object, int] = {}
        self._counts: dict[int, int] = {}  # by size
        self._nbytes: int | None = 0  # `None` while it has to be found again

    def __bool__(self) -> bool:
        return bool(self._sizes)

    @property
    def nbytes(self) -> int:
        if (nbytes := self._nbytes) is None:
            nbytes = self._nbytes = max(self._counts.copy(), default=0)
        return nbytes

    def note(self, owner: object, nbytes: int) -> None:
        """An owner counts with the largest size that it has had."""
        if nbytes > self._sizes.get(owner, 0):
            self.forget(owner)
            self._sizes[owner] = nbytes
            self._counts[nbytes] = self._counts.get(nbytes, 0) + 1
            if self._nbytes is not None:
                self._nbytes = max(self._nbytes, nbytes)

    def forget(self, owner: object) -> int:
        """Return its size."""
        nbytes = self._sizes.pop(owner, 0)
        if (count := self._counts.pop(nbytes, 0)) > 1:
            self._counts[nbytes] = count - 1
        elif count and nbytes == self._nbytes:
            self._nbytes = None
        return nbytes
