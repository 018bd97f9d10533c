"""GET requests by Python's own client, which sends an address as it is and shows the whole reply.

obstore does neither: it hides redirects and Retry-After, and refuses some valid replies. Its
transfers need no GIL, though, so `http_store` still leaves most frames to it.
"""

import atexit
import base64
import errno
import ipaddress
import os
import re
import ssl
import time
import urllib.request
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, Self
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from framefeed.base.locks import lock_for
from framefeed.base.tasks import PerProcess
from framefeed.storage.failures import Failure, connection_failure, status_failure
from framefeed.storage.options import is_set

_MOST_IDLE = 64  # As many as a `RequestPool` has threads.
_PIECE_BYTES = 1 << 20
_MOST_SKIPPED_BYTES = 1 << 14  # So much of an unwanted body is read, to keep its connection.

_idle: PerProcess[deque[tuple[object, HTTPConnection]]] = PerProcess()
"""The connections that can be used again, oldest first, each after what it leads to."""


class Reply:
    """A reply whose headers have come. Close it, which lets its connection be used again."""

    def __init__(
        self,
        url: str,
        response: HTTPResponse,
        connection: HTTPConnection,
        route: object,
        deadline: float,
    ) -> None:
        self.url = url
        self.status = response.status
        self.headers = response.headers
        self.length = response.length
        """That of the body, or None if the server has not said."""
        self._response = response
        self._connection = connection
        self._route = route
        self._deadline = deadline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: object, *_: object) -> None:
        response = self._response
        if error_class is None and response.length is not None:
            if response.length <= _MOST_SKIPPED_BYTES:
                with suppress(OSError, HTTPException):
                    response.read()
        if error_class is None and response.isclosed() and not response.will_close:
            _keep_connection(self._route, self._connection)
        else:
            response.close()
            self._connection.close()

    def pieces(self) -> Iterator[bytes]:
        """Yield the whole body, however long that takes."""
        while piece := self._read_piece(_PIECE_BYTES):
            yield piece

    def read(self, most: int) -> bytes:
        """Return the start of the body, within the time for a request."""
        pieces = []
        while most and (piece := self._read_piece(min(most, _PIECE_BYTES))):
            pieces.append(piece)
            most -= len(piece)
            if most and time.monotonic() > self._deadline:
                raise _failure(TimeoutError())
        return b"".join(pieces)

    def _read_piece(self, nbytes: int) -> bytes:
        """Return the next bytes, or none at the end. A body that ends early is a failure."""
        with _translating():
            piece = self._response.read(nbytes)
            if not piece and self._response.length:
                raise ConnectionResetError
        return piece

    def changed_at(self) -> float:
        """Return the time of the file's last change, or 0 if the server has not said."""
        return _timestamp(self.headers.get("Last-Modified"))

    def failure(self, advice: str) -> Failure:
        """Return the failure that its status stands for."""
        after = self.headers.get("Retry-After", "").strip()
        # A date is by the server's clock.
        now = _timestamp(self.headers.get("Date")) or time.time()
        wait = int(after) if after.isdecimal() else max(_timestamp(after) - now, 0)
        body = self.read(_MOST_SKIPPED_BYTES).decode("latin-1")
        return status_failure(self.status, body, advice, wait)


class HttpClient:
    """Makes single requests, and follows no redirect.

    Args:
        options: What `clients.connection_options` has returned.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._proxies: dict[tuple[str, str], SplitResult | None] = {}

    def get(self, url: str, headers: Mapping[str, str]) -> Reply:
        """Return the reply for a URL that has no password and needs no escaping."""
        parts = urlsplit(url)
        target = "/" + url.split("/", 3)[3]
        headers = {"user-agent": self._options.get("user_agent", "framefeed"), **headers}
        proxy = self._proxy_for(parts)
        if proxy is not None and parts.scheme == "http":
            target, headers = url, headers | _proxy_headers(proxy)
        context = self._tls_context() if parts.scheme == "https" else None
        route = parts.netloc, proxy, context
        deadline = time.monotonic() + self._seconds("timeout")
        with _translating():
            if (connection := _take_connection(route)) is not None:
                # The server may have closed it meanwhile.
                with suppress(ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
                    response = self._send(connection, target, headers)
                    return Reply(url, response, connection, route, deadline)
            connection = self._new_connection(parts, proxy, context)
            return Reply(url, self._send(connection, target, headers), connection, route, deadline)

    def _send(
        self, connection: HTTPConnection, target: str, headers: Mapping[str, str]
    ) -> HTTPResponse:
        """Send a request, and wait for the reply's headers."""
        try:
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(min(self._seconds("read_timeout"), self._seconds("timeout")))
            connection.request("GET", target, headers=headers)
            return connection.getresponse()
        except BaseException:
            connection.close()
            raise

    def _seconds(self, key: str) -> float:
        """Return one of the timeouts."""
        return float(self._options[key].total_seconds())

    def _new_connection(
        self, parts: SplitResult, proxy: SplitResult | None, context: ssl.SSLContext | None
    ) -> HTTPConnection:
        """Return a connection to a server or its proxy, which is not open yet."""
        host = parts.netloc if proxy is None else proxy.netloc.rpartition("@")[2]
        timeout = self._seconds("connect_timeout")
        if context is None:
            return HTTPConnection(host, timeout=timeout)
        port = None if proxy is None or proxy.port else 80
        connection = HTTPSConnection(host, port, timeout=timeout, context=context)
        if proxy is not None:
            connection.set_tunnel(parts.netloc, headers=_proxy_headers(proxy))
        return connection

    def _tls_context(self) -> ssl.SSLContext:
        """Return the context that trusts the system's authorities and the user's."""
        with lock_for(_make_tls_context):
            return _make_tls_context(
                self._options.get("root_certificate"),
                is_set(self._options.get("allow_invalid_certificates")),
                (os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            )

    def _proxy_for(self, parts: SplitResult) -> SplitResult | None:
        """Return the proxy for a server, from the options or else from the usual variables."""
        origin = parts.scheme, parts.netloc
        if origin not in self._proxies:
            if "proxy_url" in self._options:
                url, excluded = self._options["proxy_url"], self._options.get("proxy_excludes", "")
            else:
                found = urllib.request.getproxies_environment()
                url, excluded = found.get(parts.scheme) or found.get("all"), found.get("no", "")
            proxy = None
            if url and not _is_excluded(parts.hostname or "", excluded):
                proxy = urlsplit(url if "://" in url else f"http://{url}")
                if proxy.scheme != "http":
                    cause = f"The proxy's address starts with {proxy.scheme}://"
                    raise Failure(errno.EPROTO, cause, "Give its http:// one as proxy_url")
            self._proxies[origin] = proxy
        return self._proxies[origin]


@lru_cache(8)
def _make_tls_context(authorities: str | None, trusts_all: bool, _: object) -> ssl.SSLContext:
    """Return a new context, which is slow. The last argument has the variables that it reads."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As obstore, which makes the other requests.
    if authorities is not None:
        context.load_verify_locations(cadata=authorities)
    if trusts_all:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _is_excluded(host: str, excluded: str) -> bool:
    """Return whether a list in the form of NO_PROXY has a host, its domain or its network."""
    for entry in re.findall(r"[^,\s]+", excluded.lower()):
        if entry == "*" or f".{host}".endswith(f".{entry.lstrip('*.')}"):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False


def basic_authorization(user_and_password: str) -> str:
    """Return the header's value for the `user:password` of a URL."""
    user, _, password = user_and_password.partition(":")
    pair = unquote_to_bytes(user) + b":" + unquote_to_bytes(password)
    return f"Basic {base64.b64encode(pair).decode()}"


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    """Return the header with a proxy's password, if it has one."""
    password = proxy.netloc.rpartition("@")[0]
    return {"proxy-authorization": basic_authorization(password)} if password else {}


def _take_connection(route: object) -> HTTPConnection | None:
    """Return the idle connection for a route that was used last, if there is any."""
    idle = _idle.get_or_make(deque)
    with lock_for(idle):
        for entry in reversed(idle):
            if entry[0] == route:
                idle.remove(entry)
                return entry[1]
    return None


def _keep_connection(route: object, connection: HTTPConnection) -> None:
    """Add a connection to the idle ones."""
    idle = _idle.get_or_make(deque)
    with lock_for(idle):
        idle.append((route, connection))
        if len(idle) > _MOST_IDLE:
            idle.popleft()[1].close()


@atexit.register
def _close_idle_connections() -> None:
    """Close the idle connections, of each of which Python's development mode would warn."""
    idle = _idle.get_or_make(deque)
    with lock_for(idle):
        while idle:
            idle.pop()[1].close()


def _timestamp(date: str | None) -> float:
    """Return the time in a header, or 0 if it has none."""
    try:
        return parsedate_to_datetime(date or "").timestamp()
    except (ValueError, OverflowError):
        return 0


@contextmanager
def _translating() -> Iterator[None]:
    """Turn the errors of a connection into `Failure`s."""
    try:
        yield
    except (OSError, HTTPException, UnicodeError) as error:
        raise _failure(error) from None


def _failure(error: Exception) -> Failure:
    """Return the failure for an error, without its text, which may quote the request."""
    kind = type(error).__name__
    if failure := connection_failure(f"{kind} {error}" if isinstance(error, OSError) else kind):
        return failure
    if isinstance(error, OSError):
        cause = f"The connection failed ({error.strerror or kind})"
        return Failure(errno.EIO, cause, "Check the address and any proxy", "passing")
    cause = f"The address or its reply is not valid HTTP ({kind})"
    return Failure(errno.EPROTO, cause, "Check the address and any proxy")
