"""Makes the collector a certificate of its own, for a site that has no authority to sign one."""

import ipaddress
import re
import subprocess
import tempfile
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError

_REQUEST = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650 -config openssl.cnf"
# It signs nothing else, so whoever trusts it trusts only this host.
_CONFIG = """\
[req]
prompt = no
distinguished_name = subject
x509_extensions = extensions
[subject]
CN = slurmrecover collector
[extensions]
basicConstraints = critical, CA:FALSE
extendedKeyUsage = serverAuth
subjectKeyIdentifier = hash
subjectAltName = {}
"""


def own_certificate(name: str, folder: Path) -> tuple[Path, Path]:
    """The certificate and its key. They are made once, since each node has a copy of the first."""
    subject, certificate, key = _subject(name), folder / f"{name}.crt", folder / f"{name}.key"
    if certificate.exists():
        return certificate, key
    try:
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            Path(draft, "openssl.cnf").write_text(_CONFIG.format(subject))
            command = ["openssl", *_REQUEST.split(), "-keyout", "key", "-out", "certificate"]
            subprocess.run(command, cwd=draft, capture_output=True, text=True, check=True, timeout=60)
            for made, path, mode in (("key", key, 0o600), ("certificate", certificate, 0o644)):
                Path(draft, made).chmod(mode)
                Path(draft, made).replace(path)
    except (OSError, subprocess.SubprocessError) as error:
        cause = " ".join(str(getattr(error, "stderr", None) or error).split())
        raise SlurmRecoverError(f"openssl could not create {certificate} ({cause}); or give --tls-cert.") from None
    return certificate, key


def _subject(name: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(name.replace('%', '/'))}"  # a certificate cannot name an interface
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,240}", name):
            raise SlurmRecoverError(f"{name!r} is not a host name; give --tls-name the host of fleet.url.") from None
    return f"DNS:{name}"
