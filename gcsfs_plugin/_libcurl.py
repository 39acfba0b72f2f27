"""The C functions that the native connection calls: pycurl's own libcurl, and stdio.

All but `perform` keep the GIL, since getting it back from a busy thread takes 5 ms. Variadic
functions declare only their fixed arguments, which Apple's arm64 convention requires.
"""

import ctypes
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any

from pycurl import _pycurl

# A symbol is looked up in the extension module and then in the libraries that it loaded.
library = ctypes.PyDLL(_pycurl.__file__)
_libc = ctypes.PyDLL(None)


def declare(source: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = source[name]
    function.restype, function.argtypes = result, arguments
    return function


perform = declare(ctypes.CDLL(_pycurl.__file__), "curl_easy_perform", c_int, c_void_p)
init = declare(library, "curl_easy_init", c_void_p)
cleanup = declare(library, "curl_easy_cleanup", None, c_void_p)
setopt = declare(library, "curl_easy_setopt", c_int, c_void_p, c_int)
getinfo = declare(library, "curl_easy_getinfo", c_int, c_void_p, c_int)
strerror = declare(library, "curl_easy_strerror", c_char_p, c_int)
slist_append = declare(library, "curl_slist_append", c_void_p, c_void_p, c_char_p)
slist_free_all = declare(library, "curl_slist_free_all", None, c_void_p)

fmemopen = declare(_libc, "fmemopen", c_void_p, c_void_p, c_size_t, c_char_p)
open_memstream = declare(_libc, "open_memstream", c_void_p, c_void_p, c_void_p)
fdopen = declare(_libc, "fdopen", c_void_p, c_int, c_char_p)
setbuf = declare(_libc, "setbuf", None, c_void_p, c_void_p)
ftell = declare(_libc, "ftell", c_long, c_void_p)
ftrylockfile = declare(_libc, "ftrylockfile", c_int, c_void_p)
funlockfile = declare(_libc, "funlockfile", None, c_void_p)
rewind = declare(_libc, "rewind", None, c_void_p)
fclose = declare(_libc, "fclose", c_int, c_void_p)
free = declare(_libc, "free", None, c_void_p)
strlen = _libc["strlen"]

SocketHook = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_int)
CloseHook = ctypes.CFUNCTYPE(c_int, c_void_p, c_int)

# Options that pycurl keeps to itself.
ERRORBUFFER = 10010
SSL_CTX_FUNCTION = 20108
SUPPRESS_CONNECT_HEADERS = 265
XFERINFODATA = 10057
ERROR_SIZE = 256
