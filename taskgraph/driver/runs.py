"""Declares one run of a plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from taskgraph.driver.loops import running_loop
from taskgraph.driver.mail import Running
from taskgraph.driver.runner import Runner
from taskgraph.driver.tickets import Function, ScopeState, Ticket, lower_download, lower_host, lower_upload
from taskgraph.errors import UsageError
from taskgraph.graph.buffers import Buffer, Storage, access_of
from taskgraph.graph.nodes import Compute, Download, Host, Node, Run, Upload
from taskgraph.graph.origin import Origin
from taskgraph.plan.compiled import Compiled
from taskgraph.plan.instance import Instance
from taskgraph.plan.program import Program
from taskgraph.units import RESERVE

T = TypeVar("T", bound=Ticket)


def declare_run(
    runner: Runner,
    scope: ScopeState,
    plan: Compiled,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    after: Sequence[Ticket],
    label: tuple[str | None, Origin],
    new_ticket: Callable[..., T],
    count: Iterator[int],
) -> T:
    """`count` is advanced for each ticket, as its scope counts them."""
    signature, limit, devices = plan.signature, runner.memory_limit, len(runner.adapters)
    signature.check_names(inputs, outputs)
    if devices == 1 and not runner.spill:
        plan.schedule.check_fits(limit, spill=False)
    if plan.homes and plan.devices != devices:
        raise UsageError(f"the plan was placed on {plan.devices} devices, and this scheduler has {devices}")
    # The planner could not know such values, so only the order as written is known to be right.
    as_written = signature.has_hidden_edges(inputs, outputs)
    program = (plan.as_written if as_written else plan.as_planned).for_inputs(inputs)
    instance = Instance(program, inputs, outputs, scope, plan.homes)
    _check(runner, program, instance, as_written, [*inputs.items(), *outputs.items()])

    nodes: list[Node] = list(map(instance.nodes.__getitem__, program.order))
    rereads = (
        limit and plan.schedule.peak.nbytes > limit - RESERVE and not (as_written or signature.writes_sources)
    )
    own = set(instance.own) if rereads else ()
    tickets, payloads, sources, borrowed, results = {}, [], [], [], {}
    for position in program.on_host:
        node, payload, result = nodes[position], None, None
        if type(node) is Upload:
            send, payload = lower_upload(
                (node.given_name, node.origin, node.accesses, node.shape, node.dtype, node.source)
            )
            nodes[position] = send
            if send.region is not None:
                sources.append((send.region, payload))
                send.lasting = node.accesses[0].storage in own
                borrowed += [send.region] * send.lasting
        elif type(node) is Download:
            parts = node.given_name, node.origin, node.accesses, node.shape, node.dtype, node.target
            answer = node.target if node.answer is None else node.answer
            nodes[position], payload, result = lower_download(parts, answer, node.counted)
        elif type(node) is Host:
            nodes[position], payload = lower_host(node, running_loop())
        payloads.append(payload)
        results[position] = payload if type(payload) is Function else result
        if type(payload) is Function or position in program.needed:
            tickets[position] = Ticket(runner, scope, nodes[position], (), payload, result)
    for position in sorted(program.needed) if program.needed else ():
        ticket = tickets.setdefault(position, Ticket(runner, scope, nodes[position]))
        ticket._after = [tickets[each] for each in program.after.get(position, ()) if each in tickets]

    named: dict[str, Any] = {}
    for name, position in program.outputs.items():
        named[name] = outputs[name] if type(outputs.get(name)) is Buffer else results[position]
        if type(named[name]) is Function:
            named[name].outputs = named, name
    nodes.append(end := Run(*label, (), borrowed))
    last = new_ticket(runner, scope, end, after, payloads, named)
    targets = instance.targets
    dying = {
        position: [targets[each][0] for each in storages] for position, storages in program.dying.items()
    }
    for _ in range(len(tickets) + 1):
        next(count)
    runner.put(Running(last, nodes, program.after, dying, tickets))
    for region, array in sources:
        region.sample = region.form.sample(array)
    return last


def _check(
    runner: Runner, program: Program, instance: Instance, as_written: bool, given: list[tuple[str, Any]]
) -> None:
    """Runs pass the same checks if their buffers have the same forms, and are given in the same places."""
    forms: list[object] = [
        (s.nbytes, s.home, s.adopted, start, stop) for s, start, stop in instance.targets.values()
    ]
    first_places: dict[Storage, int] = {}
    for place, (name, value) in enumerate(given):
        if type(value) is Buffer:
            storage = access_of(value).storage
            forms.append(
                (name, place, first_places.setdefault(storage, place), storage.nbytes, storage.adopted)
            )
    if not as_written and program.checked == (runner.root.family, forms):
        return
    for storage in instance.own:
        runner.checks.buffer(storage)
    for node in instance.nodes:
        runner.checks.node(node)
        if as_written and isinstance(node, Compute):
            node.launch.check_aliases(node.accesses)
    if all(access.nbytes for node in instance.nodes for access in node.accesses):
        program.checked = runner.root.family, forms
