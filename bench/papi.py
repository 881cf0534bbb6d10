"""Prints how many control pings a second VPP's own Python client makes: papi.py SOCKET COUNT"""
import sys
import time

from vpp_papi import VPPApiClient

client = VPPApiClient(server_address=sys.argv[1], bootstrapapi=True)
client.connect("bench")
start, count = time.perf_counter(), int(sys.argv[2])
for _ in range(count):
    client.api.control_ping()
print(count / (time.perf_counter() - start))
client.disconnect()
