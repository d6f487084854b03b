"""How a worker that is being replaced gives its idle connections to its successor.

To close one instead would lose a request that is just then on its way, and to keep it would keep the old models.
"""

import socket
from collections.abc import Iterator


class Handover:
    """Made before the fork. Each worker that ever holds one slot shares it."""

    def __init__(self) -> None:
        self._outlet, self.inlet = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._outlet.setblocking(False)
        self.inlet.setblocking(False)

    def give(self, descriptor: int, used: bool) -> bool:
        """Returns False if there is no room just now."""
        try:
            socket.send_fds(self._outlet, [bytes([used])], [descriptor])
        except OSError:
            return False
        return True

    def take(self) -> Iterator[tuple[socket.socket, bool]]:
        """Each connection that is waiting, and whether it has carried a request."""
        while True:
            try:
                (used,), descriptors, _, _ = socket.recv_fds(self.inlet, 1, 1)
            except BlockingIOError:
                return
            for descriptor in descriptors:
                yield socket.socket(fileno=descriptor), bool(used)

    def close(self) -> None:
        self._outlet.close()
        self.inlet.close()
