"""Runs commands and moves traffic inside a test machine. Requests and answers are lines of JSON.

It is the first process of its machine (a set of namespaces, or a guest), so when its input ends, all ends.
"""
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import backends
import traffic

children = {}


def run(argv, stdin="", env=None, timeout=120, name=None):
    """With `name`, it runs in that network namespace."""
    with traffic.inside(name) if name else contextlib.nullcontext():
        start = time.perf_counter()
        done = subprocess.run(argv, input=stdin, env={**os.environ, **(env or {})}, capture_output=True, text=True,
                              errors="replace", timeout=timeout)
        timing = {"seconds": time.perf_counter() - start} if name else {}
    return {"code": done.returncode, "stdout": done.stdout, "stderr": done.stderr, **timing}


def spawn(argv, log, env=None):
    with open(log, "ab") as out:
        child = subprocess.Popen(argv, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    children[child.pid] = child
    return child.pid


def wait(pid, timeout):
    try:
        return children[pid].wait(timeout)
    except subprocess.TimeoutExpired:
        return None


def kill(pid, signal):
    subprocess.run(["kill", "-" + signal, str(pid)], stderr=subprocess.DEVNULL)


def write(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".tmp", "w", newline="") as file:
        file.write(text)
    os.rename(path + ".tmp", path)


def read(path):
    with open(path, errors="replace") as file:
        return file.read()


def ask(path, request):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(60)
        client.connect(path)
        client.sendall(request.encode())
        client.shutdown(socket.SHUT_WR)
        return client.makefile().read()


def relay(path, name, port):
    """From now on, each connection to the Unix socket `path` leads to a TCP port on that namespace's loopback."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(128)

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        while True:
            client, _ = listener.accept()
            with contextlib.suppress(OSError), traffic.inside(name):
                upstream = socket.create_connection(("127.0.0.1", port))
                for ends in (client, upstream), (upstream, client):
                    threading.Thread(target=copy, args=ends, daemon=True).start()
            # The sockets close when both copies have ended.
            client = upstream = None

    threading.Thread(target=accept, daemon=True).start()


OPERATIONS = {each.__name__: each for each in (run, spawn, wait, kill, write, read, ask, relay, *traffic.OPERATIONS, *backends.OPERATIONS)}
output = threading.Lock()


def serve(request):
    try:
        answer = {"result": OPERATIONS[request["op"]](**request["args"])}
    except Exception as error:
        answer = {"error": f"{request['op']} {json.dumps(request['args'])[:300]}: {type(error).__name__}: {error}"}
    with output:
        print(json.dumps({"id": request["id"], **answer}), flush=True)


server = os.fork()
if server:
    # Reaps orphans, such as a VPP whose agent was killed.
    while os.wait()[0] != server:
        pass
    os._exit(0)
for line in sys.stdin:
    threading.Thread(target=serve, args=(json.loads(line),), daemon=True).start()
os._exit(0)
