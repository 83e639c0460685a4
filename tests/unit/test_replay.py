"""A log given to `sandbox fault --log`."""

from pathlib import Path

import pytest

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.rules.nvidia import parse_message
from slurmrecover.sandbox.faults import driver_messages, readdressed

LOG = (Path(__file__).parents[1] / "fixtures/memory-fault.log").read_text()


@pytest.mark.parametrize(
    "saved",
    [LOG.encode(), LOG.replace("\n", "\r\n").encode("utf-16"), LOG.replace("Xid", "\x1b[31mXid\x1b[m\x1b[K").encode()],
    ids=["plain", "windows", "coloured by grep"],
)
def test_the_lines_become_the_chosen_gpus(saved):
    messages = [readdressed(message, "0000:01:00") for message in driver_messages(saved)]

    faults = filter(None, map(parse_message, messages))
    assert [(fault.code, fault.pci) for fault in faults] == [(code, "0000:01:00") for code in (48, 63, 94)]
    assert "b7" not in "".join(messages)


def test_a_log_without_the_drivers_lines_is_refused():
    with pytest.raises(SlurmRecoverError, match="no NVRM: line"):
        driver_messages(b"kernel: all is well\n")
