"""Run as a script on a sandbox node: hands its arguments to the simulated driver, and prints the reply."""

import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect("/run/hardware/driver.sock")
        driver.sendall("\t".join(sys.argv[1:]).encode() + b"\n")
        status, _, output = driver.makefile().read().partition(" ")
    print(output, end="")
    sys.exit(int(status))
