"""Reading this process's memory at an address that may be wrong, to check a guess about Paddle without a crash."""

import ctypes
import os
import sys

WORD = ctypes.sizeof(ctypes.c_void_p)


def read_bytes(address: int | None, count: int) -> bytes | None:
    """Return a few bytes at ``address``, or None if they can't be read."""
    reader, writer = os.pipe()
    try:
        # The operating system reports a bad address as an error, where our own read would end the process.
        os.write(writer, (ctypes.c_char * count).from_address(address or 1))
        return os.read(reader, count)
    except OSError:
        return None
    finally:
        os.close(reader)
        os.close(writer)


def read_word(address: int | None) -> int | None:
    """Return the pointer that is stored at ``address``, or None if it can't be read."""
    contents = read_bytes(address, WORD)
    return None if contents is None else int.from_bytes(contents, sys.byteorder)
