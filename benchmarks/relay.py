"""Make a tap device, and write each frame sent to it back after a delay: `relay.py NAME DELAY_MS`.

It works below TCP, so congestion control sees the real round trip.
"""

import fcntl
import os
import struct
import sys
import time
from collections import deque

# From <linux/if_tun.h>.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

FRAME_BYTES_MAX = 66_000
FRAMES_MAX = 100_000  # Beyond this they wait in the tap's own queue, which drops when full.
TICK_S = 0.0005  # Working in batches costs far less CPU than waking for each frame.


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    # With offload, a burst of up to 64 KB passes as one frame.
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def relay(tap: int, delay_s: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        now = time.monotonic()
        try:
            while len(held) < FRAMES_MAX:
                held.append((now + delay_s, os.read(tap, FRAME_BYTES_MAX)))
        except BlockingIOError:
            pass
        while held and held[0][0] <= now:
            os.write(tap, held.popleft()[1])
        time.sleep(TICK_S)


if __name__ == "__main__":
    device = open_tap(sys.argv[1])
    print("ready", flush=True)
    relay(device, float(sys.argv[2]) / 1000)
