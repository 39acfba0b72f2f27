"""Two things that libcurl leaves undone, where its TLS library is OpenSSL and within reach."""

import ctypes
import functools
import threading
from ctypes import c_char_p, c_int, c_ulong, c_void_p
from typing import Any

from gcsfs_plugin._libcurl import declare, library
from gcsfs_plugin._trust import Trust

# X509_V_FLAG_TRUSTED_FIRST and X509_V_FLAG_PARTIAL_CHAIN, as libcurl sets on its own stores.
_STORE_FLAGS = 0x8000 | 0x80000
_ContextHook = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)

try:
    _new_store = declare(library, "X509_STORE_new", c_void_p)
    _load = declare(library, "X509_STORE_load_locations", c_int, c_void_p, c_char_p, c_char_p)
    _set_flags = declare(library, "X509_STORE_set_flags", c_int, c_void_p, c_ulong)
    _use_store = declare(library, "SSL_CTX_set1_cert_store", None, c_void_p, c_void_p)
    _stop_thread = declare(library, "OPENSSL_thread_stop", None)
except AttributeError:
    _AVAILABLE = False
else:
    _AVAILABLE = True

_this_thread = threading.local()


class _ThreadState:
    def __del__(self, stop: Any = _stop_thread if _AVAILABLE else None) -> None:
        if stop is not None:
            stop()


def note_thread() -> None:
    """Have OpenSSL's state for this thread freed while the thread still holds the GIL.

    Left alone, it is freed under a global lock after the thread has left Python, when nothing keeps
    a fork from happening.
    """
    if not hasattr(_this_thread, "state"):
        _this_thread.state = _ThreadState()


@functools.cache
def shared_trust_hook(trust: Trust) -> Any:
    """An `SSL_CTX_FUNCTION` that applies `trust`, or `None` to leave that to libcurl.

    libcurl would parse a bundle for each connection, at 7 ms and 0.9 MiB each.
    """
    if not _AVAILABLE or trust.bundle is None:
        return None
    store = _new_store()
    if not store or not _load(store, trust.bundle, trust.folder):
        return None
    _set_flags(store, _STORE_FLAGS)

    def apply(_easy: int, context: int, _data: int) -> int:
        _use_store(context, store)
        return 0

    return _ContextHook(apply)
