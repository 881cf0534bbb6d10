"""Sends one request to the API server, and prints the milliseconds until a new UDP flow from a pod is answered as wanted.

switch.py POD ADDRESS PORT ANSWER, with [server, certificate, token, method, path, body] as JSON on standard input. It runs in the
API server's network namespace. ANSWER is the start of the backend's greeting.
"""
import http.client
import json
import ssl
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "test/rig"))
from traffic import enter

pod, address, port, answer = sys.argv[1:]
server, certificate, token, method, path, body = json.load(sys.stdin)
connection = http.client.HTTPSConnection(server, context=ssl.create_default_context(cafile=certificate))
connection.connect()
enter(f"/run/netns/{pod}")
headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
start = time.perf_counter()
connection.request(method, path, json.dumps(body), headers)
while time.perf_counter() - start < 30:
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(0.002)
        client.sendto(b"x", (address, int(port)))
        try:
            if client.recv(200).startswith(f"{answer} ".encode()):
                print((time.perf_counter() - start) * 1000)
                sys.exit()
            time.sleep(0.002)
        except OSError:
            pass
sys.exit(f"no answer from {answer}: {connection.getresponse().read()}")
