"""A host that is far from the others, also on kernels without `tc netem`.

A relay delays Ethernet frames, so TCP sees the delay as on a real link. A frame keeps its offload header,
which lets up to 64 kB pass as one, so this costs little CPU.
"""

import select
import socket
import sys
import time
from collections import deque

_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR, _SO_RCVBUFFORCE = 3, 263, 15, 33
_BUFFER = 256 * 1024 * 1024
"""More than TCP has in flight, so that no frame is lost while this process waits for a core."""


def delay(lab, host, seconds):
    """Put the relay between a host and the lab's switch. Each way takes this long."""
    switch, port = lab.network._switch, f"port{host.address.rpartition('.')[2]}"
    commands = (
        f"link set {port} nomaster",
        f"link add near-{port} type veth peer name far-{port}",
        f"link set far-{port} master br0 up",
        f"link set near-{port} up",
    )
    switch.run("ip", "-batch", "-", input="\n".join(commands))
    lab.start(sys.executable, "-I", __file__, port, f"near-{port}", seconds, on=switch, ready="connected")


def _open(card):
    plug = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    plug.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    plug.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
    plug.bind((card, _ALL_PROTOCOLS))
    return plug


def _carry(one, two, seconds):
    other, under_way, buffer = {one: two, two: one}, deque(), memoryview(bytearray(1 << 17))
    while True:
        wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for plug in select.select([one, two], [], [], wait)[0]:
            frame = bytes(buffer[: plug.recv_into(buffer)])
            under_way.append((time.monotonic() + seconds, other[plug], frame))
        while under_way and under_way[0][0] <= time.monotonic():
            _, plug, frame = under_way.popleft()
            plug.send(frame)


if __name__ == "__main__":
    plugs = _open(sys.argv[1]), _open(sys.argv[2])
    print("connected", flush=True)
    _carry(*plugs, float(sys.argv[3]))
