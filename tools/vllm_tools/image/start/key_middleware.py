"""The ASGI middleware that asks for the API key on every route.

vLLM imports it through a link in its environment, where the rest of vllm_tools is out of reach.
"""

import hmac
import os
from collections.abc import Awaitable, Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

MODULE = "_vllm_images_key"
OPEN_VARIABLE = "OPEN_ROUTES"
ALWAYS_OPEN = ("/health", "/ping", "/metrics")

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]


def opened(environ: Mapping[str, str]) -> list[str]:
    return environ.get(OPEN_VARIABLE, "").replace(",", " ").split()


def _route(scope: Message) -> str:
    """The path as the router sees it, which is without --root-path."""
    path, root = str(scope["path"]), scope.get("root_path") or ""
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _has_key(scope: Message, authorization: bytes) -> bool:
    # The keys as vLLM has parsed them, so that both checks accept the same ones. A proxy has only the variable.
    parsed = getattr(scope["app"].state, "args", None)
    keys = (parsed and parsed.api_key) or [os.environ.get("VLLM_API_KEY")]
    scheme, _, given = authorization.decode("latin-1").partition(" ")
    matches = [hmac.compare_digest(given.encode(), key.encode()) for key in keys if key]
    return scheme.lower() == "bearer" and any(matches)


class RequireKey:
    def __init__(self, app: Callable[[Message, object, Send], Awaitable[None]]) -> None:
        self.app = app
        self.open_routes = [*ALWAYS_OPEN, *opened(os.environ)]

    def _admits(self, scope: Message) -> bool:
        headers = dict(scope["headers"])
        # A browser sends no key with a preflight. vLLM's CORS middleware answers it, so it reaches no route.
        if scope.get("method") == "OPTIONS" and {b"origin", b"access-control-request-method"} <= set(headers):
            return True
        is_open = any(fnmatchcase(_route(scope), pattern) for pattern in self.open_routes)
        return is_open or _has_key(scope, headers.get(b"authorization", b""))

    async def __call__(self, scope: Message, receive: object, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # The handshake is answered with 403.
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error":"Unauthorized"}'})
