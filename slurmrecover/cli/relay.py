import sys

import click
import msgspec

from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire


@click.command()
def relay() -> None:
    """Forward requests to this node's daemon; other commands run this over ssh."""
    output = sys.stdout.buffer
    output.write(wire.RELAY_GREETING)
    output.flush()
    for request in sys.stdin.buffer:
        try:
            output.write(client.exchange(request, timeout=None))
        except client.NoDaemonError as error:
            output.write(msgspec.json.encode(wire.Refusal(str(error))) + b"\n")
        output.flush()
