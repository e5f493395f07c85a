"""Joins two new TUN devices, and holds each packet for a while on its way between them.

Usage: python -m harness.delay_line SECONDS NAME NAME

A proxy of TCP streams would acknowledge early and so hide the delay from TCP's windows.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001
LARGEST_PACKET = 65_535


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN_WITHOUT_HEADER))
    return device


def main() -> None:
    delay = float(sys.argv[1])
    one, other = map(open_device, sys.argv[2:])
    opposite = {one: other, other: one}
    in_flight: deque[tuple[float, int, bytes]] = deque()
    print("ready", flush=True)
    while True:
        pause = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(list(opposite), [], [], pause)[0]:
            packet = os.read(device, LARGEST_PACKET)
            in_flight.append((time.monotonic() + delay, opposite[device], packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, device, packet = in_flight.popleft()
            with contextlib.suppress(OSError):  # a device that is not up yet drops it
                os.write(device, packet)


if __name__ == "__main__":
    main()
