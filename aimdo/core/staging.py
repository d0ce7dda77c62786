"""The device memory of the ring that refused weights go through."""

from aimdo.core.addresses import AddressRange, OneAllocation
from aimdo.core.services import Services


class Staging:
    """One mapping, which the pager takes back as a last resort unless it is pinned."""

    def __init__(self, services: Services) -> None:
        self.addresses: AddressRange | None = None  # a new object whenever the contents are lost
        self.pinned = False
        self._services = services

    @property
    def size(self) -> int:
        return self.addresses.mapped_bytes if self.addresses else 0

    def allocate(self, nbytes: int) -> None:
        """Replace the memory, pinned or not, with `nbytes` of new memory."""
        self.release()
        self.addresses = self._services.reserve(nbytes, nbytes, OneAllocation, self._services.budget.staging)
        try:
            self.addresses.map(range(1))
        except BaseException:
            self.release()
            raise

    def release_if_idle(self) -> None:
        if not self.pinned:
            self.release()

    def release(self) -> None:
        if self.addresses:
            self._services.unreserve(self.addresses)
            self.addresses = None
