"""Runs the test's scripts in the guest, and answers on the second serial port."""

import json
import os
import subprocess
import tempfile
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
with open(port) as requests, open(os.dup(port), "w") as replies:
    print(json.dumps("ready"), file=replies, flush=True)
    for line in requests:
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            status = subprocess.call(["bash", "-ec", json.loads(line)], stdout=output, stderr=output)
            output.seek(0)
            print(json.dumps([status, output.read()]), file=replies, flush=True)
