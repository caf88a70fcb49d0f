"""Says what each span of the page's timeline is: its name, operator, line, layer and node of the call tree."""

import numpy as np

from diag.analysis.breakdown.call_tree import CallTree, Node
from diag.analysis.breakdown.lanes import Spans
from diag.analysis.breakdown.source_lines import owners, table_name
from diag.analysis.breakdown.views import operator_of
from diag.analysis.timeline.events import layer_events, user_events
from diag.results import Label
from diag.trace.builder import Interner
from diag.trace.names import OPERATOR_ROLES
from diag.trace.timeline import Ints, Mask


class SpanLabels:
    def __init__(self, tree: CallTree, listed: Ints) -> None:
        """`listed` are the nodes that the run's calls hold."""
        self._tree, self._view = tree, tree.steps.view
        self.texts, self.labels = Interner([""]), Interner()
        is_listed = np.isin(np.arange(len(tree)), listed)
        # An entry at the end of each table is for a span that has no node.
        self._is_listed = np.append(is_listed, False)
        self._call = np.append(np.searchsorted(listed, tree.nearest(is_listed)), -1)
        around = (operator_of(tree), tree.owner(Node.LINE), tree.owner(Node.LAYER))
        self._context = np.append(tree.name, -1)[np.column_stack([np.append(nodes, -1) for nodes in around])]
        self._holders = (self._view.events(*OPERATOR_ROLES), user_events(self._view), layer_events(self._view))
        self._text_of = {-1: 0}

    def plain(self, kind: str, name: str, detail: str = "", line: str = "") -> int:
        text = self.texts.ids
        return self.labels.ids[Label(kind, text[name], text[detail], line=text[line])]

    def of(self, spans: Spans, rows: Ints) -> Ints:
        if spans.events is not None:
            events = spans.events[rows]
            return self._labelled(spans.kind, self._view.host.name[events], events, *self._nodes_of(events))
        if spans.ops is not None:
            ops, nodes = self._view.ops.take(spans.ops[rows]), self._tree.op_node[spans.ops[rows]]
            return self._labelled(spans.kind, ops.name, ops.launch, nodes, nodes >= 0)
        if finding := spans.finding:
            line = f"{finding.file}:{finding.line}" if finding.file else ""
            return np.full(len(rows), self.plain(spans.kind, finding.code, finding.message, line))
        return np.full(len(rows), self.plain(spans.kind, spans.kind))

    def _nodes_of(self, events: Ints) -> tuple[Ints, Mask]:
        """Each event's own node, or else the one that it lies in. Only typical steps have nodes."""
        tree = self._tree
        is_own = np.isin(events, tree.events)
        is_typical = tree.steps.typical.marker_of(self._view.host.start[events]) >= 0
        holder = np.where(is_own, events, -1)
        holder[is_typical & ~is_own] = self._view.enclosing(events[is_typical & ~is_own], tree.events)
        return np.append(tree.event_node, -1)[np.where(holder >= 0, np.searchsorted(tree.events, holder), -1)], is_own

    def _labelled(self, kind: str, names: Ints, events: Ints, nodes: Ints, is_own: Mask) -> Ints:
        """`events` are the spans themselves, or their launch calls."""
        view, context = self._view, self._context[nodes]
        if len(loose := np.flatnonzero((nodes < 0) & (events >= 0))):
            operators, lines, layers = self._holders
            found = (
                view.enclosing(events[loose], operators),
                *(owners(view, events[loose], s) for s in (lines, layers)),
            )
            context[loose] = np.column_stack([np.where(each >= 0, view.host.name[each], -1) for each in found])
        inputs = np.full(len(events), -1)
        inputs[events >= 0] = view.host.inputs[events[events >= 0]]
        keys = np.column_stack([names, inputs, context, self._call[nodes], is_own & self._is_listed[nodes]])
        rows = keys.view(f"V{keys.itemsize * keys.shape[1]}").ravel()  # far faster to sort than with axis=0
        _, first, which = np.unique(rows, return_index=True, return_inverse=True)
        labels = [
            self._label(kind, event, *key) for event, key in zip(events[first], keys[first].tolist(), strict=True)
        ]
        return np.array(labels, dtype=np.int64)[which]

    def _label(self, kind: str, event: int, name: int, inputs: int, *context: int) -> int:
        *holders, call, is_the_call = context
        shapes = self._view.timeline.inputs(event).shapes if inputs >= 0 else ()
        detail = self.texts.ids[" ".join(str(list(shape)) for shape in shapes if shape)]
        operator, line, layer = map(self._text, holders)
        return self.labels.ids[Label(kind, self._text(name), detail, operator, line, layer, call, bool(is_the_call))]

    def _text(self, name: int) -> int:
        if name not in self._text_of:
            self._text_of[name] = self.texts.ids[table_name(self._tree.names[name])]
        return self._text_of[name]
