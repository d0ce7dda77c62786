"""Find the calls in the package that wait, and take one out."""

import ast
import functools
import importlib
import inspect
import re
from collections import Counter
from types import CodeType
from typing import NamedTuple

from tests.support import ROOT

_WAITS = re.compile(r"_?(synchronize|wait|finish|wait_for_device)")


class Site(NamedTuple):
    module: str
    scope: tuple  # the names of the class and the function around it
    span: tuple


def _span(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _verb(call):
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if _WAITS.fullmatch(name):
        return name
    # This one has no method of its own in a back end.
    return "StreamSynchronize" if "StreamSynchronize" in "".join(map(ast.dump, call.args[:1])) else None


def _calls(node, scope=()):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call) and (verb := _verb(child)):
            yield scope, verb, child
        is_scope = isinstance(child, ast.ClassDef | ast.FunctionDef)
        yield from _calls(child, (*scope, child.name) if is_scope else scope)


@functools.cache
def sites():
    """By names such as "ring.Ring.claim: wait". A second one in the same function has a 2 after it."""
    found, counts = {}, Counter()
    for path in sorted((ROOT / "aimdo").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("aimdo.compat.site.")
        for scope, verb, call in _calls(ast.parse(path.read_bytes())):
            name = f"{'.'.join([path.stem, *scope])}: {verb}"
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name} {counts[name]}"] = Site(module, scope, _span(call))
    return found


def take_out(site, patch):
    """Give the function around a call new code, which has `None` in the call's place."""

    class Remover(ast.NodeTransformer):
        def visit_Call(self, node):
            return (
                ast.copy_location(ast.Constant(None), node)
                if _span(node) == site.span
                else self.generic_visit(node)
            )

    owner = importlib.import_module(site.module)
    code = compile(Remover().visit(ast.parse(inspect.getsource(owner))), owner.__file__, "exec")
    for name in site.scope:
        owner = getattr(owner, name)
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    patch.setattr(inspect.unwrap(owner), "__code__", code)
