import click

from slurmrecover.admin.cluster import events
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import event_loop


@click.command()
@targets.nodes_argument
@json_option
def verify(nodes: list[str], as_json: bool) -> None:
    """Test the GPUs of idle nodes, and drain the nodes that fail.

    It runs the health checklist, and repair.check or else dcgmi diag. NODELIST defaults to this node. Exits with 1
    unless all nodes pass.
    """
    daemons, say = targets.daemons(), targets.say_for(nodes, to_errors=as_json)
    names, passed, said = nodes or [daemons.here], set[str](), dict[str, str]()

    def tell(node: str, event: wire.JournalEvent) -> None:
        passed.update([node] * (event.code == "health.test-passed"))
        said.setdefault(node, event.text)
        say(node, event.text)

    work = events.begin_and_watch(
        daemons, names, lambda daemon: daemon.ask(wire.Verify(), wire.Done), tell, lambda status: status.is_testing
    )
    _, errors = event_loop.run(work)
    for node in names if as_json else ():
        print_json({"node": node, "passed": node in passed, "detail": errors.get(node) or said.get(node, "")})
    targets.fail_for(nodes, {node: errors.get(node, "It did not pass.") for node in names if node not in passed})
