"""Starting the server's process and talking to it."""

import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

HOST = "127.0.0.1"
_ERRORS: dict[int, type[Exception]] = {
    400: ValueError,
    404: FileNotFoundError,
    409: FileExistsError,
    422: ValueError,
}


class ServerProcess:
    """A running server. Keeps no connection, so any thread or fork may call it."""

    def __init__(self, port: int, options: Mapping[str, Any]) -> None:
        self._owner = os.getpid()
        self._tls: ssl.SSLContext | None = None
        if options["tls"]:
            # The peer is our own child on a socket that we bound, whatever its certificate says.
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE
        with socket.create_server((HOST, port), backlog=2048) as listener:
            self.port: int = listener.getsockname()[1]
            arguments = {**options, "listener": listener.fileno(), "parent": self._owner}
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "gcs_emulator._server", json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle.
                text=True,
            )
        assert self._child.stdout is not None
        try:
            with self._child.stdout as output:
                report = output.readline().strip()
            if report != "ready":
                raise OSError(f"The emulator did not start: {report or 'its process exited'}")
        except BaseException:
            self.stop()
            raise

    @property
    def pid(self) -> int:
        return self._child.pid

    def wait(self) -> int:
        return self._child.wait()

    def stop(self) -> None:
        """End the process. In a fork of its owner, do nothing."""
        if os.getpid() == self._owner:
            self._child.kill()
            self._child.wait()

    def send(
        self, method: str, route: str, parts: Sequence[bytes | memoryview] = (), **query: object
    ) -> bytes:
        """Call an admin route, and raise its error as a built-in exception."""
        connection = (
            http.client.HTTPSConnection(HOST, self.port, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(HOST, self.port)
        )
        given = urlencode({key: value for key, value in query.items() if value is not None})
        headers = {"Content-Length": str(sum(map(len, parts))), "Content-Type": "application/json"}
        try:
            connection.request(method, f"/_emulator/{route}?{given}", parts, headers)
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise _ERRORS.get(response.status, OSError)(body.decode())
        return body

    def call(self, method: str, route: str, document: object = None, **query: object) -> Any:
        """Like `send`, with JSON both ways."""
        parts = [] if document is None else [json.dumps(document).encode()]
        return json.loads(self.send(method, route, parts, **query))
