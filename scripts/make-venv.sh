#!/bin/sh
# Makes the virtual environment, after installing Python and a C compiler on a Debian that lacks them.
# Set PYTHON to choose the interpreter.
set -eu
venv=$1

find_python() {
    for python in ${PYTHON:-/usr/bin/python3 python3 python3.13 python3.12 python3.11 python3.10}; do
        "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && return
    done
    return 1
}

missing=
find_python || missing="python3 python3-venv ca-certificates"
echo '#include <stdio.h>' | cc -E - >/dev/null 2>&1 || missing="$missing gcc libc6-dev"

if [ -n "$missing" ]; then
    if ! grep -qsx 'ID=debian' /etc/os-release; then
        echo "Install Python 3.10 or later with its venv module, and a C compiler, then run this again." >&2
        echo "  Ubuntu:      sudo apt-get install python3-venv gcc libc6-dev" >&2
        echo "  RHEL family: sudo dnf install python3.12 gcc" >&2
        exit 1
    fi
    as_root=
    [ "$(id -u)" = 0 ] || as_root=sudo
    if [ -n "$as_root" ] && ! command -v sudo >/dev/null; then
        echo "As root, run: apt-get install $missing" >&2
        exit 1
    fi
    echo "Installing $missing"
    $as_root apt-get update -qq
    # shellcheck disable=SC2086
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
    find_python || { echo "${PYTHON:-python3} is not Python 3.10 or later with the venv module." >&2; exit 1; }
fi

[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
