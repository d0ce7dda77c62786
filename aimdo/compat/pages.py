"""A page table with what only comfy_aimdo's API asks for: a callback before a page goes, and a forced close."""

from collections.abc import Callable

from aimdo.core.page_table import PageTable


class SavedPages(PageTable):
    save: Callable[[int], None] | None = None
    """Called with a page that is about to be unmapped. If it raises, the page stays."""

    def unmap(self, page: int, cause: str) -> None:
        if self.save and self.addresses.mapped[page]:
            try:
                self.services.users.wait_for_device()
                self.save(page)
                self.services.users.wait_for_device(again=True)  # for the copies that it has queued
            except BaseException:
                self.raise_watermark(page + 1)
                raise
        elif self.addresses.mapped[page]:  # its clients may count on that, and use a page after its unpin
            self.services.users.wait_for_device()
        super().unmap(page, cause)

    def abandon(self) -> None:
        """Close the table within a change, whatever is pinned or unsaved."""
        self.save = None
        for region in self.regions:
            region.pins = 0
            region.mark_stale()
        if not self.closed:
            self.raise_watermark(len(self.addresses.mapped))
        self.close(cause="its VBAR was closed")
