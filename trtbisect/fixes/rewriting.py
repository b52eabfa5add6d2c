"""The rewrites that apply to a fault, each at every place that has it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from trtbisect.fixes.failing_part import FailingPart
from trtbisect.fixes.fix import Fix
from trtbisect.graph.bodies import innermost
from trtbisect.graph.index import Graph
from trtbisect.graph.protos import all_nodes, node_key
from trtbisect.rewrites import REWRITES
from trtbisect.rewrites.tools.splice import Rewrite, Rewritten
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.meter import OutOfTime
from trtbisect.trials.runtime import Runtime


def rewrites(
    failing: FailingPart,
    declined: list[str],
    *,
    exact: bool = True,
    is_open: Callable[[str, str], bool] = lambda action, key: True,
) -> Iterator[Fix]:
    """`declined` gets the limits that kept one from applying. `is_open` says whether an action may touch a node."""
    whole, runtime, seen = failing.whole, failing.prober.trials.runtime, set[tuple[str, frozenset[str]]]()
    operators = {node_key(node): node.op_type for node in all_nodes(whole.graph.nodes)}
    for here, everywhere in _anchors(failing):
        for rewrite in (rewrite for rewrite in REWRITES if rewrite.exact == exact):
            # With several kinds of node at fault, changing one kind may do.
            kinds = [{kind} for kind in dict.fromkeys(operators[key] for key in here)]
            for kind in (*kinds, {operators[key] for key in here}):
                keys = frozenset(key for key in everywhere if operators[key] in kind and is_open(rewrite.action, key))
                if keys.isdisjoint(here) or (rewrite.action, keys) in seen:
                    continue
                seen.add((rewrite.action, keys))
                result = _attempt(rewrite, whole.graph, keys, runtime)
                if result.graph and not result.keys.isdisjoint(here):
                    edit, case = partial(_rewritten, rewrite, runtime), whole.with_graph(result.graph)
                    yield Fix(rewrite.action, edit, result.keys, exact, case, result.made, result.remarks)
                else:
                    declined += (remark for remark in result.remarks if remark not in declined and not result.graph)


def _attempt(rewrite: Rewrite, graph: Graph, keys: frozenset[str], runtime: Runtime) -> Rewritten:
    """A node that trips one rewrite must not cost the user the others."""
    try:
        return rewrite.at(graph, keys, runtime)
    except OutOfTime:
        raise
    except Exception as error:
        return Rewritten(None, frozenset(), (f"A bug in trtbisect ended {rewrite.edit.__name__}: {error!r}",))


def _anchors(failing: FailingPart) -> Iterator[tuple[list[str], frozenset[str]]]:
    """Where to edit at this place and at all: the culprits, then what holds them, then what feeds them."""
    graph, places = failing.whole.graph, failing.everywhere
    nodes, inner = list(all_nodes(graph.nodes)), innermost(graph, failing.culprits)
    yield inner, places
    holders = [node_key(node) for node in nodes if any(node_key(it) in places for it in all_nodes([node]))]
    yield [key for key in failing.culprits if key not in inner], frozenset(holders) - places
    producers = {name: node_key(node) for node in nodes for name in node.output}

    def feeding(keys: frozenset[str]) -> list[str]:
        read = (name for node in nodes if node_key(node) in keys for name in node.input if name)
        return [producers[name] for name in read if name in producers and producers[name] not in keys]

    yield feeding(frozenset(inner)), frozenset(feeding(places))


def _rewritten(rewrite: Rewrite, runtime: Runtime, case: Candidate, keys: frozenset[str]) -> Candidate | None:
    graph = rewrite(case.graph, keys, runtime)
    return case.with_graph(graph) if graph else None
