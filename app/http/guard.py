"""Who may call: the key, or without one, only programs and pages of this machine."""

import functools
import hmac

from app.errors import HttpError
from app.http.endpoints import Headers
from app.settings import Settings, is_loopback

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PUBLIC_PATHS = HEALTH_PATHS | {"/", "/docs"}


@functools.lru_cache(maxsize=64)
def _names_loopback(host: bytes) -> bool:
    name = host[1:].partition(b"]")[0] if host.startswith(b"[") else host.partition(b":")[0]
    return is_loopback(name.decode("latin-1"))


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._open = settings.no_auth
        self._origins = {origin.encode() for origin in settings.cors_origins}

    def check(self, path: str, headers: Headers) -> None:
        if self._key is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if hmac.compare_digest(token.strip(), self._key) and scheme.lower() == b"bearer":
                return
            if path not in _PUBLIC_PATHS and not path.startswith("/static/"):
                fault = "is wrong" if token else "is missing"
                raise HttpError(401, "unauthorized", f"The API key {fault}. Send it as 'Authorization: Bearer KEY'.")
        elif not self._open:
            # A web page can reach loopback too: by a form or fetch (Origin), or by rebinding its own name (Host).
            host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
            if not _names_loopback(host):
                detail = "Without a key the Host must be a loopback name. Set OPSERVE_API_KEY, or pass --no-auth."
                raise HttpError(403, "foreign_host", detail)
            if origin is not None and origin.partition(b"://")[2] != host and self._origins.isdisjoint({origin, b"*"}):
                detail = "Pages of another origin may not call this service. OPSERVE_CORS_ORIGINS allows them."
                raise HttpError(403, "foreign_origin", detail)
