"""What the kernel knows of a caller, and a transport does not tell."""

import asyncio
import fcntl
import socket
import sys
import termios


def undelivered_bytes(transport: asyncio.Transport) -> int:
    """What has been written and has not reached the caller."""
    count = transport.get_write_buffer_size()
    # Linux holds megabytes, and takes more only once a third of them has gone. That hides a slow reader's progress.
    if count and sys.platform == "linux":
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        count += int.from_bytes(queued, sys.byteorder)
    return count


def was_reset(transport: asyncio.Transport) -> bool:
    """For a transport that reads no more, and so would not notice."""
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
