"""The errors that aimdo adds to Python's and torch's."""


class DriverError(RuntimeError):
    """A driver or the operating system refused a call. The message names the call."""


class PolicyError(RuntimeError):
    """A policy raised, or proposed something that the pager will not do. The message names the policy."""


class NoRoom(DriverError):
    """The device's memory, or the budget, is used up. Users meet it as `torch.OutOfMemoryError`."""

    def for_user(self) -> Exception:
        import torch

        return torch.OutOfMemoryError(str(self))
