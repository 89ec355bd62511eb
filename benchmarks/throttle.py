"""A web proxy on loopback that is one slow line: all its tunnels share the bandwidth."""

import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LOOPBACK = "127.0.0.1"
_PACKET_BYTES = 4096


class Line:
    """One direction."""

    def __init__(self, bits_per_second: float, delay: float) -> None:
        self._seconds_per_byte, self._delay = 8 / bits_per_second, delay
        self._lock, self._free_at, self.bytes = threading.Lock(), 0.0, 0

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        receiver = threading.Thread(target=_deliver, args=(under_way, sink), daemon=True)
        receiver.start()
        with suppress(OSError):
            while packet := source.recv(_PACKET_BYTES):
                with self._lock:
                    # A sleep that ran a little late must not slow the line down.
                    start = max(self._free_at, time.monotonic() - 0.02)
                    self._free_at = sent = start + len(packet) * self._seconds_per_byte
                    self.bytes += len(packet)
                under_way.put((sent + self._delay, packet))
                time.sleep(max(0, sent - time.monotonic()))
        under_way.put((0, b""))
        receiver.join()


def _deliver(under_way: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    with suppress(OSError):
        while (item := under_way.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            sink.sendall(item[1])
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def slow_proxy(
    port: int, bits_per_second: float = 1e6, delay: float = 0.2
) -> Iterator[tuple[dict[str, str], Line, Line]]:
    """Every tunnel leads to `port` on loopback. Gives a client's environment, and the lines."""
    up, down = Line(bits_per_second, delay), Line(bits_per_second, delay)

    class Tunnel(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self) -> None:
            while self.rfile.readline().strip():  # the CONNECT request
                pass
            with suppress(OSError), socket.create_connection((LOOPBACK, port)) as server:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                back = threading.Thread(target=down.carry, args=(server, self.request), daemon=True)
                back.start()
                up.carry(self.request, server)
                back.join()

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://{LOOPBACK}:{proxy.server_address[1]}"
        try:
            yield {"https_proxy": address, "no_proxy": ""}, up, down
        finally:
            proxy.shutdown()
