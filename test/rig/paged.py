"""paged.py TAP ADDRESS PORT...: hands a tap one UDP packet per port, with all but its Ethernet header in a page."""
import fcntl
import os
import socket
import struct
import sys

TUNSETIFF, TAP_NO_PI_NAPI_FRAGS = 0x400454CA, 0x2 | 0x1000 | 0x10 | 0x20

tap = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", sys.argv[1].encode(), TAP_NO_PI_NAPI_FRAGS))
for port in sys.argv[3:]:
    header = struct.pack("!BBHIBBH4s4s", 0x45, 0, 128, 0, 64, 17, 0, socket.inet_aton("172.20.0.2"), socket.inet_aton(sys.argv[2]))
    total = sum(struct.unpack("!10H", header))
    header = header[:10] + struct.pack("!H", ~(total + (total >> 16)) & 0xFFFF) + header[12:]
    os.writev(tap, [bytes.fromhex("5254000000775254000000780800"), header + struct.pack("!4H", 1, int(port), 108, 0) + bytes(100)])
