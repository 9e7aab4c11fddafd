"""A TCP relay on loopback that stands for a network: `slow_link.py PORT SECONDS`. Prints its own port, then serves.

It holds back what the server at PORT sends, so each round trip takes SECONDS longer.
"""

import socket
import sys
import threading
import time
from contextlib import suppress


def relay(source: socket.socket, target: socket.socket, delay: float) -> None:
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := source.recv(2**20):
            if delay:
                time.sleep(delay)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        threading.Thread(target=relay, args=(client, server, 0), daemon=True).start()
        threading.Thread(target=relay, args=(server, client, float(sys.argv[2])), daemon=True).start()
