"""The TCP ports that native libraries open in this process, and how to shut strangers out of them."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

from rltoolkit.errors import RunError

_TCP_MD5SIG_EXT, _FLAG_PREFIX = 32, 1  # from linux/tcp.h


def listeners() -> Iterator[socket.socket]:
    """Each listening TCP socket of this process, lent until the next."""
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            each = socket.socket(fileno=os.dup(int(name)))
        except OSError:  # closed meanwhile
            continue
        with each:
            internet = each.family in (socket.AF_INET, socket.AF_INET6)
            if internet and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield each


@contextlib.contextmanager
def closing_new_listeners() -> Iterator[None]:
    """After the block, the ports that it opened accept no new caller. Connections that it made go on.

    The kernel is told to demand a signature (RFC 2385) under a key that nobody knows.
    """
    earlier = {each.getsockname() for each in listeners()}
    yield
    for each in listeners():
        if each.getsockname() not in earlier:
            try:
                for everyone in _every_address(each.family):
                    request = struct.pack("128sBBHi80s", everyone, _FLAG_PREFIX, 0, 32, 0, os.urandom(32))
                    each.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, request)
            except OSError as error:
                raise RunError(
                    f"This kernel cannot close the learners' ports to strangers ({error.strerror}). Use one learner."
                ) from None


def _every_address(family: int) -> list[bytes]:
    """The socket addresses that match every caller, with a prefix of no bits. An IPv6 port may serve IPv4 too."""
    if family == socket.AF_INET:
        return [struct.pack("H", family)]
    return [struct.pack("H6x16s", family, socket.inet_pton(family, address)) for address in ("::", "::ffff:0.0.0.0")]
