"""HAProxy with the configuration that we ship, and a name server that stands in for Docker's."""

import contextlib
import os
import socket
import socketserver
import struct
import subprocess
import threading
from collections.abc import Iterator, Sequence

from tests.serving import ROOT, free_port


@contextlib.contextmanager
def _name_server(addresses: Sequence[str]) -> Iterator[int]:
    """Gives its port. It answers every question with `addresses` as they are at the time."""

    class Answer(socketserver.DatagramRequestHandler):
        def handle(self) -> None:
            query = self.rfile.read()
            question = query[12 : query.index(0, 12) + 5]
            # Each record points back at the name in the question, and is of type A and class IN.
            records = [struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(each) for each in addresses]
            self.wfile.write(
                query[:2] + struct.pack("!5H", 0x8180, 1, len(records), 0, 0) + question + b"".join(records)
            )

    with socketserver.UDPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def proxy(addresses: Sequence[str], replica_port: int) -> Iterator[int]:
    """Gives the port of a proxy in front of the replicas at these loopback addresses."""
    port = free_port()
    with _name_server(addresses) as name_port:
        variables = {
            "PROXY_BIND": f"127.0.0.1:{port}",
            "PROXY_DNS": f"127.0.0.1:{name_port}",
            "PROXY_REPLICAS": f"opserve:{replica_port}",
        }
        command = ["haproxy", "-q", "-db", "-f", str(ROOT / "deploy" / "haproxy.cfg")]
        with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
            try:
                yield port
            finally:
                process.terminate()
