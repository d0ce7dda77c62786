"""Send the calls of another library's functions through a function of ours, for a while.

The function object itself gets other code. Replacing its name in its module would miss every caller that has
already said `from library import function`, as nearly all have.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from itertools import dropwhile
from types import FunctionType, ModuleType
from typing import Any


def _detoured(*args: Any, _detour: Callable[..., Any], **kwargs: Any) -> Any:
    return _detour(*args, **kwargs)


class Detours:
    """Has each library's detours made when it is imported, which may be later or never."""

    def __init__(self, by_module: Mapping[str, Callable[["Detours", ModuleType], None]]) -> None:
        self._by_module = by_module
        self._originals: dict[FunctionType, FunctionType] = {}

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]  # a new list, because another thread may be importing
        for name, make in self._by_module.items():
            if module := sys.modules.get(name):
                make(self, module)

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        while self._originals:
            function, original = self._originals.popitem()
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
            del vars(function)["__wrapped__"]

    def add(self, owner: object, name: str, detour: Callable[..., Any]) -> None:
        """Make a module's or class's own function call `detour(original, *args, **kwargs)`.

        One that is missing is skipped. So is a closure, such as a method that hands over to `super()`.
        """
        function = inspect.unwrap(vars(owner).get(name), stop=self._originals.__contains__)  # type: ignore[arg-type]
        if not isinstance(function, FunctionType) or function.__closure__ or function in self._originals:
            return
        original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
        original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
        self._originals[function] = vars(function)["__wrapped__"] = original  # which keeps its signature
        function.__kwdefaults__ = {
            **(function.__kwdefaults__ or {}),
            "_detour": functools.partial(detour, original),
        }
        function.__code__ = _detoured.__code__

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Let the later finders find a library's module, and make its detours once it has run."""
        if name not in self._by_module:
            return None
        later = dropwhile(lambda finder: finder is not self, sys.meta_path)
        others = (finder for finder in later if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_detour(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self._by_module[name](self, module)

            spec.loader.exec_module = execute_and_detour  # type: ignore[method-assign]
        return spec
