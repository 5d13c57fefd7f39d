"""Who may ask: whoever has the key, or without one, any program but a web page."""

import hmac
import ipaddress
import re

from aiohttp import hdrs, web

from k3lab.apps.server.errors import ApiError


def check_access(request: web.Request, key: str | None, only_loopback: bool) -> None:
    """A page from anywhere can make its browser post to a loopback port. It cannot know the key, or hide its Origin.

    A page whose own name is made to resolve to 127.0.0.1 reads without an Origin, but gives that name as the Host.
    """
    if key is not None:
        scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_bytes(given.strip()), _bytes(key)):
            raise ApiError(401, "invalid_api_key", "send the server's key as Authorization: Bearer KEY")
    elif hdrs.ORIGIN in request.headers:
        raise ApiError(403, "forbidden_origin", "a server without an API key answers no web page")
    elif only_loopback and not is_loopback(re.sub(r":\d*$", "", request.headers.get(hdrs.HOST, "localhost"))):
        raise ApiError(403, "forbidden_host", "a server without an API key answers only to localhost and its addresses")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
