"""Let inductor optimize the graph that it would have without aimdo, and only then take the copies out of it.

What inductor fuses, and so where it rounds, depends on the operators that it sees. So for inference it sees
torch's own, on weights that `aimdo::fetch` copies. After its rewrites of the graph, one more pass turns each
matmul of such a copy into `aimdo::apply`, which is as opaque as the library call that it replaces. Without that
pass the graph is still right, only slower. inductor has no public way to add one beside the user's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from aimdo.models.internals import grouped_mm, is_called_from

aten = torch.ops.aten

OPAQUE_MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default, grouped_mm.default
_VIEWS = aten.view.default, aten.reshape.default, aten.expand.default, aten.permute.default, aten.unsqueeze.default
_WORTH_A_LOOKUP = 16 << 20  # bytes. A smaller table is copied if that keeps the graph as it is

Fold = Callable[[Graph, Node, Node], Node | None]
"""Adds the node that does as one does, without the other, which is a fetch or a view of one, if it can."""


def is_compiling_for_inference() -> bool:
    """Return whether the graph that is being traced goes to inductor, and has no backward pass.

    One with a backward pass might keep each copy until then.
    """
    return is_called_from("torch._inductor.compile_fx") and is_called_from(function="aot_dispatch_base_graph")


@functools.cache
def install(is_fetch: Callable[[object], bool], fold: Fold) -> None:
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import PatternMatcherPass

    class Folding(PatternMatcherPass):
        def apply(self, graph: Any) -> int:
            graph = getattr(graph, "graph", graph)
            for fetch in [node for node in graph.nodes if is_fetch(node.target)]:
                _fold_users(graph, fetch, fold)
            return 0

    pass_patterns.append(Folding())


def _fold_users(graph: Graph, weight: Node, fold: Fold) -> None:
    for user in list(weight.users):
        if user.target in (aten.permute.default, aten.t.default):
            _fold_users(graph, user, fold)
        elif user.op == "call_function":
            _fold(graph, user, weight, fold)
    if not weight.users:
        graph.erase_node(weight)


def _fold(graph: Graph, node: Node, fetch: Node, fold: Fold) -> None:
    is_lookup = node.target is aten.embedding.default and node.args[0] is fetch
    is_pick = node.target is aten.index.Tensor and node.args[0] is fetch and len(node.args[1]) == 1  # type: ignore
    ids: Any = node.args[1] if is_lookup else node.args[1][0] if is_pick else None  # type: ignore[index]
    is_matmul = node.target in OPAQUE_MATMULS or "grouped_mm_fallback" in str(node.target)
    is_opaque = is_matmul or (is_pick and _goes_into_matmuls(node))
    is_fused = isinstance(ids, Node) and ids.meta["val"].dtype in (torch.int32, torch.int64) and not is_opaque
    if is_fused and not (_is_input(ids) or fetch.meta["val"].nbytes >= _WORTH_A_LOOKUP):
        return
    with graph.inserting_before(node):
        if folded := _in_two_steps(node, fetch, ids, fold) if is_fused else is_opaque and fold(graph, node, fetch):
            folded.meta = node.meta | folded.meta  # which names its kernel
            node.replace_all_uses_with(folded)
            graph.erase_node(node)


def _in_two_steps(node: Node, table: Node, ids: Node, fold: Fold) -> Node | None:
    """Fetch the rows of a lookup, and look each up again by its position. inductor fuses that like the original.

    One row more is fetched, or inductor would see that a single one needs no index, and build another kernel.
    """
    graph = node.graph

    def call(func: Any, *args: Any) -> Node:
        made = graph.call_function(func, args)
        with node.meta["val"].fake_mode:
            made.meta["val"] = func(*torch.fx.node.map_arg(args, lambda each: each.meta["val"]))
        return made

    def look_up(rows: Node, indices: Node) -> Node:
        return call(node.target, rows, indices if node.target is aten.embedding.default else [indices])

    lookup = look_up(table, call(torch.ops.aimdo.one_more.default, ids))
    if rows := fold(graph, lookup, table):
        rows.meta = lookup.meta
    graph.erase_node(lookup)
    return rows and look_up(rows, call(torch.ops.aimdo.positions.default, ids))


def _goes_into_matmuls(node: Node) -> bool:
    return all(
        user.target in OPAQUE_MATMULS or (user.target in _VIEWS and _goes_into_matmuls(user))
        for user in node.users
    )


def _is_input(node: Any) -> bool:
    return bool(node.op == "placeholder" or (node.target in _VIEWS and _is_input(node.args[0])))
