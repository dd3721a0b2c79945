"""A TCP relay that drops a connection, to imitate a bad network between a client and the service."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


class Link(BaseRequestHandler):
    def handle(self):
        relay = self.server
        with socket.create_connection(("127.0.0.1", relay.target)) as upstream, suppress(ConnectionError):
            other = {self.request: upstream, upstream: self.request}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)
                if source is upstream and relay.after in data and not relay.dropped:
                    relay.dropped = True
                    return


@contextmanager
def dropping_relay(port, after):
    """Yield a relay to `port`. It drops one connection: the first whose response contains the bytes `after`."""
    with ThreadingTCPServer(("127.0.0.1", 0), Link) as relay:
        relay.port, relay.target, relay.after, relay.dropped = relay.server_address[1], port, after, False
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
