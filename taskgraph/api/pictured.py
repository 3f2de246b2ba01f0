"""How graphs and plans show themselves."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from taskgraph.graph.origin import place
from taskgraph.pictures.drawable import Drawable
from taskgraph.pictures.text import Table, listed, paragraph
from taskgraph.plan.template import Template
from taskgraph.units import format_bytes

if TYPE_CHECKING:
    import networkx

    from taskgraph.pictures.canvas import Canvas


class Pictured(Drawable):
    """What graphs and plans share for showing themselves."""

    _libraries = ("matplotlib", "igraph")
    _template: Template

    @abstractmethod
    def to_networkx(self) -> "networkx.DiGraph[int]": ...

    def _network(self) -> "networkx.DiGraph[int]":
        import networkx  # slow to import, and eager programs never need it

        network: networkx.DiGraph[int] = networkx.DiGraph()
        for index, (node, edges) in enumerate(zip(self._template.nodes, self._template.edges(), strict=True)):
            network.add_node(
                index, kind=node.kind, size=node.nbytes, name=node.name, declared_at=place(node.origin)
            )
            network.add_edges_from((earlier, index, {"reason": reason}) for earlier, reason in edges.items())
        return network

    def _draw(self, canvas: "Canvas") -> None:
        from taskgraph.pictures import dag

        dag.draw(self.to_networkx(), canvas)

    def _caption(self) -> str:
        inputs, outputs = (listed(list(names)) for names in (self._template.inputs, self._template.outputs))
        return paragraph(f"Inputs: {inputs or 'none'}. Outputs: {outputs or 'none'}.")

    def _listing(self) -> str:
        network = self.to_networkx()
        rows = []
        for index, node in sorted(network.nodes(data=True), key=lambda pair: pair[1].get("step", pair[0])):
            after = listed([network.nodes[earlier]["name"] for earlier in network.predecessors(index)], 3)
            rows.append((node["name"], node["kind"], format_bytes(node["size"]), after, node["declared_at"]))
        return Table(("node", "kind", "needs", "after", "declared at"), rows).html()
