"""Text over a `FileWriter`."""

import io
from types import TracebackType
from typing import Any, NoReturn

from cisternfs._writer import FileWriter, despite


class TextWriter(io.TextIOWrapper):
    """Unlike its base, publishes nothing if a `with` block is left by an exception."""

    def __init__(self, file: FileWriter, **options: Any) -> None:
        self._file = file
        try:
            marked = "".encode(options.get("encoding") or "utf-8") != b""
        except LookupError:  # Such as "locale". The base class decides.
            marked = False
        try:
            # The base writes a byte-order mark at offset 0 alone, but asks only a seekable file.
            vars(file)["seekable"] = lambda: marked
            super().__init__(file, **options)
        except BaseException as error:
            despite(error, file.discard)
            raise
        finally:
            del vars(file)["seekable"]

    def commit(self) -> None:
        self._file.commit()

    def discard(self) -> None:
        self._file.discard()

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            despite(error, self.discard)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._file.__reduce__()
