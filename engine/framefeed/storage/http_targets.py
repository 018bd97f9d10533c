"""Where the requests for an HTTP address go: to that address, or to where it last redirected.

Hubs count each request to their own address, and redirect it to a signed one that soon expires. So
a *target* is kept for as long as it works.
"""

import errno
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from framefeed.base.locks import lock_for
from framefeed.base.tasks import PerProcess
from framefeed.storage.clients import fork_guard, make_http_client
from framefeed.storage.failures import Failure
from framefeed.storage.http_client import HttpClient, Reply
from framefeed.storage.options import is_set
from framefeed.storage.urls import escape_url, is_http, password_of

_REDIRECTS = 301, 302, 303, 307, 308
_MOST_REDIRECTS = 10
_MOST_TARGETS = 1 << 15
_STILL_THERE = 206, 429, 503  # After any other status, a target is looked up again.
# A path that obstore sends unchanged when it is given as a key.
_PLAIN_PATH = re.compile(r"(/([\w.~+=,@!:$&;()-]|%20)+)+", re.ASCII)
# obstore follows a redirect unseen, and keeps only these headers from another host.
_GUARDED_HEADERS = {"authorization", "cookie"}
# obstore needs a client for each query, and each client keeps its own connections open.
_MOST_CLIENTS, _CLIENT_IDLE_SECONDS = 32, 5

_clients: PerProcess[OrderedDict[object, tuple[Any, float]]] = PerProcess()
"""obstore's clients with the time of their last use, oldest first."""


class _Target(NamedTuple):
    """Where an address has led. A later one is another object, even if it has the same URL."""

    url: str
    is_redirect: bool


class Targets:
    """The targets of one store's addresses, in one process.

    Args:
        connection: What `clients.connection_options` has returned.
        origin: The `scheme://host` that was given, which alone is sent the `default_headers`.
        has_redirected: Whether any address has been redirected before.
    """

    def __init__(self, connection: Mapping[str, Any], origin: str, has_redirected: bool) -> None:
        self._connection = connection
        self._origin = origin
        self._client = HttpClient(connection)
        self._targets: OrderedDict[str, _Target] = OrderedDict()
        self._token = object()
        """It stands for these settings among the keys of `_clients`."""
        self.has_redirected = has_redirected

    def get(self, url: str, headers: Mapping[str, str]) -> Reply:
        """Return the reply for an address: from its target, or else after its redirects."""
        while True:
            target = self._targets.get(url)
            if target is not None and target.is_redirect:
                if (reply := self._ask_target(url, target, headers)) is not None:
                    return reply
            # One thread finds the new target, and the others then use it.
            is_direct = not self.has_redirected or (target is not None and not target.is_redirect)
            with nullcontext() if is_direct else lock_for(self, url):
                now = self._targets.get(url)
                if now is None or now is target or not now.is_redirect:
                    return self._follow(url, headers)

    def _ask_target(self, url: str, target: _Target, headers: Mapping[str, str]) -> Reply | None:
        """Return a target's reply, or None if it has lapsed."""
        try:
            reply = self._ask(target.url, headers)
        except Failure:
            self._forget(url, target)  # The next try may be sent to another mirror.
            raise
        if reply.status in _STILL_THERE:
            return reply
        with reply:
            self._forget(url, target)
        return None

    def _forget(self, url: str, target: _Target) -> None:
        """Drop a target, unless another thread has replaced it."""
        if self._targets.get(url) is target:
            self._targets.pop(url, None)

    def _follow(self, given: str, headers: Mapping[str, str]) -> Reply:
        """Return the reply at the end of an address's redirects, and keep where that was."""
        url = given
        for _ in range(_MOST_REDIRECTS + 1):
            reply = self._ask(url, headers)
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                if reply.status == 206 or (reply.status in _STILL_THERE and url != given):
                    self.has_redirected |= url != given
                    self._targets[given] = _Target(url, is_redirect=url != given)
                    if len(self._targets) > _MOST_TARGETS:
                        self._targets.popitem(last=False)
                return reply
            with reply:
                url = self._redirected(url, reply.headers["Location"])
        raise Failure(errno.ELOOP, "The server redirects in a circle", "It may want a login")

    def _redirected(self, url: str, location: str) -> str:
        """Return the URL that a Location header means, if it is safe to follow."""
        location = location.strip().encode("latin-1").decode(errors="surrogateescape")
        try:
            # A whole URL may be signed, and `urljoin` would tidy it.
            target = location if is_http(location) else urljoin(url, location)
            is_valid = is_http(target) and urlsplit(target).port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            cause = "The server redirects to no HTTP address"
            raise Failure(errno.EPROTO, cause, "Download the file")
        if target.startswith("http:") and not self._allows_http():
            cause = "The server redirects from https:// to http://"
            raise Failure(errno.EPROTO, cause, "To follow it, set allow_http in storage_options")
        return escape_url(target.partition("#")[0].replace(password_of(target), "", 1))

    def _allows_http(self) -> bool:
        """Return whether requests may go without TLS."""
        return self._origin.startswith("http:") or is_set(self._connection.get("allow_http"))

    def _ask(self, url: str, headers: Mapping[str, str]) -> Reply:
        """Make one request."""
        return self._client.get(url, {**self._own_headers(url), **headers})

    def _own_headers(self, url: str) -> dict[str, str]:
        """Return the user's headers and password for the server that was given, and else none."""
        secure_origin = self._origin.replace("http:", "https:", 1)
        is_own = url.lower().startswith((f"{self._origin.lower()}/", f"{secure_origin.lower()}/"))
        return dict(self._connection["default_headers"]) if is_own else {}

    def obstore_for(self, url: str) -> tuple[Any, str] | None:
        """Return one of obstore's stores and the key by which it asks for an address's target.

        Returns None if the target is unknown, if obstore would send it changed, could pass its
        headers on or cannot be used in this process, or if too many of its clients are in use.
        """
        target = self._targets.get(url)
        if target is None and self.has_redirected:
            return None
        url = url if target is None else target.url
        if self._own_headers(url).keys() - _GUARDED_HEADERS:
            return None
        scheme, _, host, rest = url.split("/", 3)
        path, mark, query = f"/{rest}".partition("?")
        if "'" in query or "\\" in path or not fork_guard.claim():
            return None
        base, key = url, ""
        if _PLAIN_PATH.fullmatch(path):  # One client then serves the whole server.
            base, key = f"{scheme}//{host}/{mark}{query}", unquote(path[1:])
        store = _shared_client((self._token, base), lambda: self._make_obstore(base))
        return None if store is None else (store, key)

    def _make_obstore(self, base: str) -> Any:
        """Return a new one of obstore's stores."""
        own = {"default_headers": self._own_headers(base), "allow_http": self._allows_http()}
        return make_http_client(base, {"user_agent": "framefeed", **self._connection, **own})


def _shared_client(key: object, make: Callable[[], Any]) -> Any:
    """Return the client of a key, or a new one if there is room for it, or else None."""
    clients = _clients.get_or_make(OrderedDict)
    with lock_for(clients):
        now = time.monotonic()
        if key in clients:
            client = clients.pop(key)[0]
        else:
            while clients and now - next(iter(clients.values()))[1] > _CLIENT_IDLE_SECONDS:
                clients.popitem(last=False)
            if len(clients) >= _MOST_CLIENTS:
                return None
            client = make()
        clients[key] = client, now
    return client
