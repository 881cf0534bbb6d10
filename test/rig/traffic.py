"""Real sockets in named network namespaces. Every operation is bounded in time."""
import contextlib
import ctypes
import hashlib
import itertools
import os
import select
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

libc = ctypes.CDLL(None, use_errno=True)
IP_RECVTTL, IP_MTU_DISCOVER, IPV6_MTU_DISCOVER, SO_RCVBUFFORCE = 12, 10, 23, 33
handles = {}
numbers = itertools.count(1)
BLOCK = os.urandom(1 << 20)


def enter(path):
    with open(path) as namespace:
        if libc.setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns")


@contextlib.contextmanager
def inside(name):
    enter(f"/run/netns/{name}")
    try:
        yield
    finally:
        enter("/proc/1/ns/net")


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def open_socket(name, address, kind, protocol=0, timeout=10):
    with inside(name):
        result = socket.socket(family_of(address), kind, protocol)
    result.settimeout(timeout)
    result.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if kind != socket.SOCK_STREAM:
        result.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
    return result


def endpoint(name, address, port):
    with inside(name):
        return socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0][4]


def keep(value):
    number = next(numbers)
    handles[number] = value
    return number


def connect(source, sink, address, port=0, timeout=10):
    """Opens a TCP connection and keeps both ends."""
    with open_socket(sink, address, socket.SOCK_STREAM, timeout=timeout) as listener:
        listener.bind(("", port))
        listener.listen()
        client = open_socket(source, address, socket.SOCK_STREAM, timeout=timeout)
        try:
            client.connect(endpoint(source, address, listener.getsockname()[1]))
            server, peer = listener.accept()
        except OSError:
            client.close()
            raise
    server.settimeout(timeout)
    return {"handle": keep((client, server)), "peer": peer[0]}


def pour(sender, receiver, size):
    def send():
        digest = hashlib.sha1()
        for offset in range(0, size, len(BLOCK)):
            chunk = (struct.pack("Q", offset) + BLOCK[8:])[:size - offset]
            digest.update(chunk)
            sender.sendall(chunk)
        return digest.hexdigest()

    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send)
        digest, left = hashlib.sha1(), size
        while left:
            chunk = receiver.recv(min(left, 1 << 20))
            if not chunk:
                break
            digest.update(chunk)
            left -= len(chunk)
    return sent.result(), digest.hexdigest()


def exchange(handle, size):
    """Moves `size` bytes each way. Returns the hashes of what was sent and of what arrived."""
    client, server = handles[handle]
    start = time.monotonic()
    there, back = pour(client, server, size), pour(server, client, size)
    retransmits = sum(struct.unpack_from("I", end.getsockopt(6, socket.TCP_INFO, 104), 100)[0] for end in (client, server))
    return {"sent": [there[0], back[0]], "received": [there[1], back[1]], "seconds": time.monotonic() - start,
            "retransmits": retransmits}


def close(handle):
    for each in handles.pop(handle):
        each.close()


def datagrams(source, sink, address, sizes, protocol=None, port=0, ttl=None, bind=None, group=False, timeout=2, tries=3):
    """Sends one datagram of each size, of UDP or of another IP protocol, and reports what the far kernel delivers.

    The first may be tried again: VPP drops the packet that makes it ask for a neighbour.
    """
    kind = socket.SOCK_DGRAM if protocol is None else socket.SOCK_RAW
    v6 = ":" in address
    level = socket.IPPROTO_IPV6 if v6 else socket.IPPROTO_IP
    with open_socket(sink, address, kind, protocol or 0) as receiver, open_socket(source, address, kind, protocol or 0) as sender:
        if protocol is None:
            receiver.bind(("", port))
            port = receiver.getsockname()[1]
        receiver.setsockopt(level, socket.IPV6_RECVHOPLIMIT if v6 else IP_RECVTTL, 1)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        if group:
            with inside(sink):
                index = socket.if_nametoindex("eth0")
            packed = socket.inet_pton(family_of(address), address.split("%")[0])
            request = packed + struct.pack("I", index) if v6 else packed + struct.pack("II", 0, index)
            receiver.setsockopt(level, socket.IPV6_JOIN_GROUP if v6 else socket.IP_ADD_MEMBERSHIP, request)
        if ttl:
            for option in (socket.IPV6_UNICAST_HOPS, socket.IPV6_MULTICAST_HOPS) if v6 else (socket.IP_TTL, socket.IP_MULTICAST_TTL):
                sender.setsockopt(level, option, ttl)
        if bind:
            sender.bind((bind, 0))
        target = endpoint(source, address, port)
        results = []
        for position, size in enumerate(sizes):
            results.append(None)
            attempts = 1 if position else tries
            for attempt in range(attempts):
                payload = os.urandom(size)
                sender.sendto(payload, target)
                if not select.select([receiver], [], [], timeout if attempt == attempts - 1 else timeout / 4)[0]:
                    continue
                data, extras, _, peer = receiver.recvmsg(1 << 17, 64)
                if protocol is not None and not v6:
                    data = data[(data[0] & 15) * 4:]
                results[-1] = {"intact": data == payload, "ttl": struct.unpack("i", extras[0][2])[0], "from": peer[0]}
                if data == payload:
                    break
        return results


def stream_start(source, sink, address, rate=1000, limit=900):
    """Numbered datagrams at a steady rate, until `stream_stop` or `limit` seconds."""
    receiver = open_socket(sink, address, socket.SOCK_DGRAM, timeout=0.3)
    receiver.bind(("", 0))
    sender = open_socket(source, address, socket.SOCK_DGRAM)
    target = (address, receiver.getsockname()[1])
    state = {"stop": False, "sent": 0, "seen": set(), "gap": 0.0, "sending": True}

    def send():
        deadline = time.monotonic() + limit
        while not state["stop"] and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                sender.sendto(struct.pack("Qd", state["sent"], time.monotonic()), target)
            state["sent"] += 1
            time.sleep(1 / rate)
        state["sending"] = False

    def receive():
        last = None
        while True:
            try:
                number, _ = struct.unpack("Qd", receiver.recv(64))
            except TimeoutError:
                if state["sending"]:
                    continue
                return
            now = time.monotonic()
            state["gap"], last = max(state["gap"], now - (last or now)), now
            state["seen"].add(number)

    threads = [threading.Thread(target=job, daemon=True) for job in (send, receive)]
    for thread in threads:
        thread.start()
    return keep((state, threads, sender, receiver))


def stream_stop(handle):
    state, threads, *ends = handles.pop(handle)
    state["stop"] = True
    for thread in threads:
        thread.join()
    for end in ends:
        end.close()
    return {"sent": state["sent"], "lost": state["sent"] - len(state["seen"]), "longestGap": state["gap"]}


def send_frames(source, link, frames):
    with inside(source), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        sender.bind((link, 0))
        for frame in frames:
            sender.send(bytes.fromhex(frame))


def capture_start(name, link):
    with inside(name):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        tap.bind((link, 3))
    return keep((tap,))


def capture_stop(handle, quiet=0.1, limit=2000):
    """The frames that arrived, in hex. Waits until none has come for `quiet` seconds."""
    frames = []
    with handles.pop(handle)[0] as tap:
        while len(frames) < limit and select.select([tap], [], [], quiet)[0]:
            data, about = tap.recvfrom(1 << 17)
            if about[2] != socket.PACKET_OUTGOING:
                frames.append(data.hex())
    return frames


OPERATIONS = [connect, exchange, close, datagrams, stream_start, stream_stop, send_frames, capture_start, capture_stop]
