"""half-close.py serve PORT, or half-close.py ask SECONDS ADDRESS PORT: a server that answers long after its client's FIN."""
import socket
import sys
import threading
import time

# The request is large, so that its FIN rides on a segment that Linux has not cut up.
PADDING = 300_000


def answer(connection):
    with connection:
        request = connection.makefile("rb").read()
        time.sleep(int(request))
        connection.sendall(b"%d" % len(request))


if sys.argv[1] == "serve":
    listener = socket.create_server(("::", int(sys.argv[2])), family=socket.AF_INET6, dualstack_ipv6=True)
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()

seconds = int(sys.argv[2])
with socket.create_connection((sys.argv[3], int(sys.argv[4])), timeout=seconds + 4) as client:
    client.sendall(sys.argv[2].encode().ljust(PADDING))
    client.shutdown(socket.SHUT_WR)
    sys.exit(client.recv(20) != b"%d" % PADDING)
