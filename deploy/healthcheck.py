"""The image's health check: whether the container's first process is ready where it was told to listen."""

import http.client
import os
import re
import sys
from pathlib import Path


def setting(name: str, command: str, default: str) -> str:
    """As the service reads it: the last flag in the command, whose words end in NUL, or else the variable."""
    flags = re.findall(f"\0--{name}[=\0]([^\0]*)", command)
    return flags[-1] if flags else os.environ.get(f"OPSERVE_{name.upper()}") or default


def is_ready(command: str) -> bool:
    host, port = setting("host", command, "127.0.0.1"), int(setting("port", command, "8000"))
    # A container may have IPv6 turned off on its loopback, and `::` takes IPv4 too.
    connection = http.client.HTTPConnection(host if host.strip("0:.") else "127.0.0.1", port)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    finally:
        connection.close()


if __name__ == "__main__":
    sys.exit(not is_ready(os.fsdecode(Path("/proc/1/cmdline").read_bytes())))
