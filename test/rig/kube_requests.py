"""Sends [method, path, body] requests, given as JSON on standard input: kube_requests.py ADDRESS CERTIFICATE TOKEN"""
import http.client
import json
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

address, certificate, token = sys.argv[1:]
requests = json.load(sys.stdin)
LANES = min(4, len(requests))


def send(lane):
    connection = http.client.HTTPSConnection(address, timeout=60, context=ssl.create_default_context(cafile=certificate))
    for method, path, body in requests[lane::LANES]:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection.request(method, path, json.dumps(body), {"Authorization": f"Bearer {token}", "Content-Type": kind})
        answer = connection.getresponse()
        text = answer.read()
        assert answer.status < 300, text


with ThreadPoolExecutor(max(1, LANES)) as pool:
    list(pool.map(send, range(LANES)))
