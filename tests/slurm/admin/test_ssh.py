"""The commands through OpenSSH itself, whose server is started on a pipe for each login."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tools import run_from, unpacked


@pytest.mark.slow
@pytest.mark.needs_root
@pytest.mark.parametrize("shell", ["bash", "tcsh"])
def test_a_node_is_reached_through_a_login_shell_that_prints(make_cluster, tmp_path, shell):
    cluster, root = make_cluster(nodes=1), unpacked("openssh", "openssh-client", "openssh-server", "tcsh")

    def program(name):
        return next(root.glob(f"**/*bin/{name}"), f"/bin/{name}")

    for key in ("host", "user"):
        run_from(root, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key, check=True)
    libraries = ":".join(map(str, [*root.glob("usr/lib/*-linux-gnu"), *root.glob("lib/*-linux-gnu")]))
    server = [f"HostKey {tmp_path}/host", f"AuthorizedKeysFile {tmp_path}/user.pub", "StrictModes no", "UsePAM no"]
    server += [f"Sshd{name.title()}Path {it}" for name in ("session", "auth") for it in root.glob(f"**/sshd-{name}")]
    variables = f"PATH={Path(sys.executable).parent}:/usr/bin:/bin SLURMRECOVER_SOCKET=/run/n1/control.sock"
    files = {
        "sshd_config": [*server, f"SetEnv {variables}"],
        "ssh_config": [
            f"ProxyCommand {program('sshd')} -i -f {tmp_path}/sshd_config",
            *("StrictHostKeyChecking no", f"UserKnownHostsFile {tmp_path}/known", "IdentitiesOnly yes"),
            *("Host n1", f"IdentityFile {tmp_path}/user", "Host n2", f"IdentityFile {tmp_path}/host"),
        ],
        "passwd": [f"root:*:0:0::{tmp_path}:{program(shell)}", "sshd:*:999:999::/run/sshd:/bin/false"],
        "ssh": ["#!/bin/sh", f'LD_LIBRARY_PATH={libraries} exec {program("ssh")} -F {tmp_path}/ssh_config "$@"'],
        ".bashrc": ["printf 'Welcome\\nto the cluster'"],
        ".cshrc": ["echo Welcome"],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        (tmp_path / name).chmod(0o755)
    script = (
        f"mount --bind {tmp_path}/passwd /etc/passwd; mount -t tmpfs none /run; mkdir -m 755 /run/sshd; "
        f"ln -s {cluster.folder}/nodes/n1/run /run/n1; exec {sys.executable} -m slurmrecover status 'n[1-2]' --json"
    )

    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["unshare", "--mount", "sh", "-ec", script], capture_output=True, text=True, env=environment)

    assert "n2: ssh failed (root@n2: Permission denied" in done.stderr and "without a password" in done.stderr
    assert (done.returncode, json.loads(done.stdout)["node"]) == (1, "n1")
