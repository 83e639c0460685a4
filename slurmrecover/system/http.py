"""One HTTP request. No error names the URL, which is often a secret, since users can read `status`."""

import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.system.text import decode

_TIMEOUT = 10.0
_MAX_REPLY = 8 << 20


def request(
    url: str, body: bytes | None, authorization: str | None, ca_file: str | None = None, by_proxy: bool = False
) -> tuple[int, bytes]:
    """The reply's status and body. The libraries take several MB, so only a daemon that posts loads them."""
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    headers = {"Content-Type": "application/json", "User-Agent": "slurmrecover"}
    headers |= {"Authorization": authorization} if authorization else {}
    # Without a handler for redirects, which would turn a POST into a GET and pass the token on.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler(None if by_proxy else {}))
    opener.add_handler(urllib.request.HTTPHandler())
    try:
        if (scheme := urlsplit(url).scheme) == "https":
            try:
                opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file)))
            except OSError as error:
                raise SlurmRecoverError(f"{ca_file} cannot be read as PEM certificates ({error.strerror}).") from None
        elif scheme != "http":
            raise ValueError
        with opener.open(urllib.request.Request(url, body, headers), timeout=_TIMEOUT) as reply:
            return reply.status, reply.read(_MAX_REPLY)
    except (ValueError, http.client.InvalidURL):
        raise SlurmRecoverError("its token is malformed, or its URL, which begins with http:// or https://.") from None
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            why, fix = cause.verify_message.rstrip("."), "; for a collector's own, give fleet.ca_file or --ca-file"
            raise SlurmRecoverError(f"its certificate is not trusted ({why}){fix * (not by_proxy)}.") from None
        raise SlurmRecoverError(f"{getattr(cause, 'strerror', None) or type(cause).__name__}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_in_the_clear(url: str) -> bool:
    """Whether others on the network could read a request to it."""
    try:
        parts = urlsplit(url)
    except ValueError:  # which the request will name
        return False
    return parts.scheme == "http" and not is_loopback(parts.hostname or "")


def bearer(token_file: str | None) -> str | None:
    return f"Bearer {read_secret(token_file)}" if token_file else None


def read_secret(path: str) -> str:
    try:
        return decode(Path(path).read_bytes(), errors="replace").strip()
    except OSError as error:
        raise SlurmRecoverError(f"{path} cannot be read ({error.strerror}).") from None
