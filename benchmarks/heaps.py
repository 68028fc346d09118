"""The C heap of a contestant's process, whose layout can move a step's time by more than any contestant does.

glibc gives freed memory back to the system and faults it in again in the next step. How much of it depends on where
each tensor happens to lie, and processes that are forked alike get the same luck every time.
"""

from __future__ import annotations

import ctypes
import platform
import random

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 * 2**20
CAN_KEEP_MEMORY = platform.libc_ver()[0] == "glibc"


def scatter() -> list[bytearray]:
    """Leave holes of random sizes in the heap, for as long as the returned blocks are held."""
    draw = random.SystemRandom()
    # Under 128 KiB each, since freeing a larger block would raise the allocator's thresholds.
    blocks = [bytearray(int(2 ** draw.uniform(9, 16))) for _ in range(draw.randrange(100, 400))]
    return draw.sample(blocks, len(blocks) // 2)


def keep_memory() -> None:
    """From now on freed memory stays in the process, as it does in torch's allocator for a GPU."""
    libc = ctypes.CDLL(None)
    if not (libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1) and libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)):
        raise OSError("The allocator refused to keep freed memory.")
