import re
import sys

import click

from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.core.model.faults import Remedy
from slurmrecover.node import tools
from slurmrecover.node.gpu.nvml import NoAnswerError, ToolError
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import event_loop

_ACTIONS = [each.value for each in Remedy if each not in (Remedy.RESET_WHEN_IDLE, Remedy.AWAIT_LINK)]


@click.command()
@click.argument("part")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--action", type=click.Choice(_ACTIONS), help="What the daemon should do about the fault.")
@click.option("--reason", callback=targets.parse_reason, help="What is wrong.  [default: the output of COMMAND]")
@click.option(
    "--name", default="Site check", show_default=True, help="The name of your check, shown in place of an Xid number."
)
@click.option(
    "--still-works", is_flag=True, help="Kill no jobs. Move those that can checkpoint when another node is free."
)
@click.option("--clear", is_flag=True, help="Clear this check's fault, then verify and resume the node.")
@click.option(
    "--timeout",
    default=60.0,
    show_default=True,
    type=click.FloatRange(0.1, 86400),
    help="The timeout for COMMAND, in seconds.",
)
@click.option(
    "--nodes",
    metavar="NODELIST",
    multiple=True,
    callback=targets.parse,
    help="Raise the fault on these nodes instead of this one.",
)
@json_option
def fault(
    part: str,
    command: tuple[str, ...],
    action: str | None,
    reason: str,
    name: str,
    still_works: bool,
    clear: bool,
    timeout: float,
    nodes: list[str],
    as_json: bool,
) -> None:
    """Raise a fault from your own health check, to be handled like an Xid.

    PART is a GPU's index, UUID or PCI address. `node`, or any other word, means the whole node. With COMMAND, the fault
    is raised if COMMAND fails or hangs (exit status 1), and cleared if it passes (exit status 0).

    \b
      slurmrecover fault 3 --action reset-gpu --reason "dcgmi diag fails"
      slurmrecover fault /scratch --action drain --still-works -- mountpoint /scratch
    """
    if not re.fullmatch(wire.CHECK_NAME, name):
        raise click.UsageError(
            "--name may have up to 40 letters, digits, spaces, dots and dashes; put the rest into --reason."
        )
    if not clear and not (action and (reason or command)):
        raise click.UsageError("Give --action, and --reason or a COMMAND after --; or --clear.")
    if command and (clear or nodes):
        raise click.UsageError("COMMAND runs on this node, and clears the fault itself; leave out --nodes and --clear.")
    failure = event_loop.run(_failure_of(command, timeout)) if command else None
    reason, has_passed = ": ".join(filter(None, (reason, failure))), clear or failure == ""
    finding = wire.SiteFinding(name, part, Remedy(action or "drain"), reason, still_works, has_passed, bool(command))
    replies, errors = targets.on_each(nodes, lambda daemon: daemon.ask(finding, wire.SiteFindingReply))
    for node, reply in replies.items():
        if as_json:
            print_json({"node": node, "passed": has_passed, "incident": reply.incident, "is_new": reply.is_new})
        elif reply.text:
            targets.say_for(nodes, to_errors=False)(node, reply.text)
    targets.fail_for(nodes, errors)
    sys.exit(bool(failure))


async def _failure_of(command: tuple[str, ...], timeout: float) -> str:
    """A check that cannot be run says nothing about the node."""
    try:
        done = await tools.attempt(command, timeout)
    except NoAnswerError as error:
        return str(error)
    except ToolError as error:
        raise click.UsageError(f"No fault was raised for {command[0]}: {error}.") from None
    return tools.words_of(done) if done.status else ""
