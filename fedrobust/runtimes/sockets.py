"""Addresses, proxies, listening sockets and TLS settings, for both ends of a connection.

Failures become errors that name the setting to fix.
"""

import errno
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pydantic import AfterValidator

from fedrobust.errors import InputError, first_line, quote
from fedrobust.identity import certificates
from fedrobust.progress import Log

_EXPIRY_NOTICE = timedelta(days=14)


def split_address(address: str) -> tuple[str, int]:
    """Split ``HOST:PORT`` into its host and its port. Raises ``ValueError`` for anything else."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise ValueError(f'{quote(address)} is not an address. Write "HOST:PORT", with no https://')


def _validate_address(address: str) -> str:
    split_address(address)
    return address


def _validate_proxy(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    # The message leaves the URL out, since it may hold a password.
    raise ValueError('a proxy must be written as "http://HOST:PORT"')


Address = Annotated[str, AfterValidator(_validate_address)]
"""The type of a setting that holds ``HOST:PORT``."""
Proxy = Annotated[str, AfterValidator(_validate_proxy)]
"""The type of a setting that holds a proxy's URL."""


def proxy_for(address: str, chosen: str | None) -> str | None:
    """Return the proxy through which to reach ``address``: ``chosen``, or else the system's."""
    if chosen:
        return chosen
    if proxy_bypass(address):
        return None
    url = getproxies().get("https")
    if not url:
        return None
    if "://" not in url:
        url = f"http://{url}"
    try:
        return _validate_proxy(url)
    except ValueError as error:
        raise InputError(f"HTTPS_PROXY cannot be used: {error}.") from None


def listen_address_for(address: str) -> str:
    """Return where to listen so that others can dial ``address``.

    That is its port on every interface, except that a loopback address stays on loopback.
    """
    host, port = split_address(address)
    if host in ("localhost", "::1") or host.startswith("127."):
        return address
    is_ipv6 = ":" in host
    return f"[::]:{port}" if is_ipv6 else f"0.0.0.0:{port}"


def listen(address: str, setting_name: str) -> socket.socket:
    """Open a listening socket. ``setting_name`` is the setting to name if ``address`` cannot be
    used."""
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause = "the port is in use. Stop what holds it"
        else:
            cause = f"{error.strerror}. Check it"
        raise InputError(
            f"Cannot listen on {address}: {cause}, or change {setting_name}."
        ) from None


def load_certificate(context: ssl.SSLContext, certificate: Path, key: Path, log: Log) -> None:
    """Load a server's certificate into ``context``, and warn if it will soon expire.

    New connections use it at once, so a renewal needs no restart.
    """
    expiry = certificates.expiry(certificate)
    fix = f"Renew it with `fedrobust certificate --out {certificate.parent}`, or at your authority."
    if expiry < datetime.now(UTC):
        raise InputError(f"{certificate} expired on {expiry:%Y-%m-%d}. {fix}")
    try:
        # A failed load would spoil the context that is in use, so try a spare one first.
        spare_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        spare_context.load_cert_chain(certificate, key, password=b"")
        context.load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        raise InputError(
            f"{key} cannot be used as the key of {certificate} ({first_line(error)}). "
            "Set server.private_key to its key, as PEM with no password."
        ) from None
    if expiry - _EXPIRY_NOTICE < datetime.now(UTC):
        log("certificate", f"{certificate} expires on {expiry:%Y-%m-%d}. {fix}")


def client_context(authority: str | None) -> ssl.SSLContext:
    """Return TLS settings that trust the PEM file ``authority``, or else the system's list."""
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise InputError(
            f"{authority} is not a PEM certificate ({first_line(error)}). Name the coordinator's "
            "ca.crt, or your company's as Base-64 text: `openssl x509 -inform der` converts a .cer."
        ) from None


def explain_certificate_error(error: BaseException, address: str) -> InputError | None:
    """If an untrusted certificate caused ``error``, return an error that names the fix."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return None

    reason = cause.verify_message.rstrip(".")
    if "expired" in reason:
        fix = "Ask the coordinator to renew it with `fedrobust certificate`"
    elif "mismatch" in reason:
        fix = "Set coordinator to a name that the certificate lists"
    else:
        fix = (
            "If your company inspects TLS, give its certificate with an invitation as --authority, "
            "or add it to your ca.crt. Otherwise, set authority to the coordinator's ca.crt"
        )
    return InputError(f"The certificate of {address} is not trusted: {reason}. {fix}.")
