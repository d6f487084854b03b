"""The Python client. `opserve` itself gives each of these names."""

from opserve.client.clients import AsyncClient, Client
from opserve.client.errors import (
    AccessError,
    ArgumentError,
    BadReplyError,
    ConnectionFailedError,
    InvalidRequestError,
    LimitError,
    NotFoundError,
    OpserveError,
    OrderError,
    ServerError,
    StatusError,
    TimedOutError,
    TraceError,
    TransportError,
    UnavailableError,
)
from opserve.client.replies import Cost, Plan, Result
from opserve.client.requests import Spec, node

__all__ = [
    "AccessError", "ArgumentError", "AsyncClient", "BadReplyError", "Client", "ConnectionFailedError", "Cost",
    "InvalidRequestError", "LimitError", "NotFoundError", "OpserveError", "OrderError", "Plan", "Result",
    "ServerError", "Spec", "StatusError", "TimedOutError", "TraceError", "TransportError", "UnavailableError", "node",
]  # fmt: skip
