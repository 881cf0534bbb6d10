"""Answers ARP and neighbour solicitations on eth0 for two addresses that the host does not have, as MetalLB does."""
import select
import socket
import struct
import sys

v4, v6 = socket.inet_aton(sys.argv[1]), socket.inet_pton(socket.AF_INET6, sys.argv[2])
index = socket.if_nametoindex("eth0")
arp = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
arp.bind(("eth0", 0x0806))
mac = arp.getsockname()[4]

with open("/proc/net/if_inet6") as rows:
    link_local = next(bytes.fromhex(row[:32]) for row in rows if row.startswith("fe80") and row.split()[-1] == "eth0")
discovery = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
discovery.bind(("::", 0))
group = socket.inet_pton(socket.AF_INET6, "ff02::1:ff00:0")[:13] + v6[13:]
discovery.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, group + struct.pack("I", index))
discovery.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 255)
sender = [(socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, link_local + struct.pack("I", index))]

while True:
    ready, _, _ = select.select([arp, discovery], [], [])
    if arp in ready:
        frame = arp.recv(200)
        if frame[20:22] == b"\0\1" and frame[38:42] == v4:
            arp.send(frame[22:28] + mac + frame[12:20] + b"\0\2" + mac + v4 + frame[22:32])
    if discovery in ready:
        message, asker = discovery.recvfrom(200)
        if message[0] == 135 and message[8:24] == v6:
            discovery.sendmsg([bytes([136, 0, 0, 0, 0x60, 0, 0, 0]) + v6 + b"\2\1" + mac], sender, 0, asker)
