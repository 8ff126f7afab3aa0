"""`s3://` and `gs://` locations, through TensorStore's key-value stores.

An object store has no folders and no rename. It must be strongly consistent, as S3 and GCS are: a read or
a listing sees every write and deletion that has returned.
"""

import errno
import functools
import os
from collections import deque
from typing import Any, Self, final

import numpy as np
import tensorstore as ts

from splitstep._checkpoint.storage import Location, OutputStream
from splitstep._spec.arrays import NDArray

OBJECT_BYTES = 16 * 2**20  # TensorStore sends an object in one request, from memory.
TIMEOUT = 120.0  # Seconds for one request, its retries included.
RETRIES = {"max_retries": 8, "initial_delay": "0.25s", "max_delay": "16s"}
_UPLOADS = 4


@final
class ObjectPath(Location):
    """A key, or a prefix of keys, in a bucket: `s3://bucket/key` or `gs://bucket/key`."""

    has_folders = False

    def names(self) -> list[str]:
        keys = _wait(self._below().list())
        return sorted({key.decode(errors="replace").partition("/")[0] for key in keys} - {""})

    def is_file(self) -> bool:
        return bool(self._key) and _wait(self._store.read(self._key, byte_range=slice(0, 0))).state == "value"

    def read(self, most_bytes: int) -> bytes:
        return self._value(_wait(self._store.read(self._key)))

    def read_into(self, offset: int, out: NDArray) -> int:
        return len(out) if self.read_ranges(np.array([offset]), out[None]) else 0

    def read_ranges(self, offsets: NDArray, out: NDArray) -> bool:
        store, size = self._store, out.shape[1]
        with ts.Batch() as batch:  # Ranges that lie close together become one request.
            reads = [
                store.read(self._key, byte_range=slice(at, at + size), batch=batch) for at in offsets.tolist()
            ]
        try:
            for read, row in zip(reads, out, strict=True):
                row[...] = np.frombuffer(self._value(_wait(read)), np.uint8)
        except OSError as error:
            if str(error).startswith("OUT_OF_RANGE"):
                return False
            raise
        return True

    def touch(self) -> None:
        self.write(b"")

    def write(self, data: bytes) -> None:
        _wait(self.start_write(data))

    def start_write(self, data: bytes) -> "ts.Future[Any]":
        return self._store.write(self._key, data)

    def stream(self) -> OutputStream:
        return _ObjectStream(self)

    def publish(self, data: bytes, target: Self) -> None:
        """Commits by a conditional write, which not every S3 store honours, so it also looks afterwards.

        Whoever revokes a save removes this file first, and then reads `target`. This writes `target` first,
        and then looks for this file. So at least one of the two sees what the other did.
        """
        store, key = self._store, target._key
        before = _wait(store.read(key))
        if self.is_file():
            written = _wait(store.write(key, data, if_equal=before.stamp.generation)).generation
            now = None if written else _wait(store.read(key))
            if now is not None and now.state == before.state == "missing" and self.is_file():
                # SeaweedFS refuses TensorStore's way of asking that a key be absent, even when it is.
                written = _wait(store.write(key, data)).generation
            # A retry fails the condition if the first try arrived and only its answer was lost.
            if written or (now is not None and now.value == data):
                if self.is_file():
                    _wait(store.write(self._key, None))
                    return
                previous = before.value if before.state == "value" else None
                _wait(store.write(key, previous, if_equal=written))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.text)

    def remove(self) -> None:
        below = self._below()
        deletions = [below.write(key, None) for key in _wait(below.list())]
        for deletion in deletions or [self._store.write(self._key, None)]:
            _wait(deletion)

    @property
    def _key(self) -> str:
        return "".join(self.text.split("/", 3)[3:])

    @property
    def _store(self) -> ts.KvStore:
        scheme, _, bucket = self.text.split("/", 3)[:3]
        # The variables of Amazon's own clients. TensorStore reads only those for credentials.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return open_bucket(scheme, bucket, endpoint, region)

    def _below(self) -> ts.KvStore:
        return self._store + f"{self._key}/" if self._key else self._store

    def _value(self, result: ts.KvStore.ReadResult) -> bytes:
        if result.state != "value":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.text)
        return result.value


class _ObjectStream:
    def __init__(self, path: ObjectPath) -> None:
        self.file_bytes = OBJECT_BYTES
        self._path = path
        self._buffer = bytearray()
        self._count = 0
        self._uploads: deque[ts.Future[Any]] = deque()

    def write(self, data: NDArray) -> None:
        while len(data):
            room = self.file_bytes - len(self._buffer)
            self._buffer += data[:room].data
            data = data[room:]
            if len(self._buffer) == self.file_bytes:
                self._upload()

    def flush(self) -> None:
        if self._buffer:
            self._upload()
        while self._uploads:
            _wait(self._uploads.popleft())

    def close(self) -> None:
        while self._uploads:
            self._uploads.popleft().cancel()

    def _upload(self) -> None:
        if len(self._uploads) == _UPLOADS:
            _wait(self._uploads.popleft())
        self._uploads.append(ObjectPath(f"{self._path}.{self._count}").start_write(bytes(self._buffer)))
        self._count += 1
        self._buffer.clear()


@functools.cache
def open_bucket(scheme: str, bucket: str, endpoint: str | None, region: str | None) -> ts.KvStore:
    spec: dict[str, Any] = {"driver": "gcs", "bucket": bucket, "gcs_request_retries": RETRIES}
    if scheme == "s3:":
        spec = {"driver": "s3", "bucket": bucket, "s3_request_retries": RETRIES}
        if endpoint:
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region or "us-east-1"}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # Then no metadata service is asked.
            spec["aws_credentials"] = {"type": "environment"}
    try:
        store: ts.KvStore = _wait(ts.KvStore.open(spec))
    except ValueError as error:
        raise OSError(_reason(error)) from error
    return store


def _wait(future: "ts.Future[Any]") -> Any:
    try:
        return future.result(timeout=TIMEOUT)
    except TimeoutError:
        future.cancel()
        raise TimeoutError(f"the object store did not answer within {TIMEOUT:g} s") from None
    except (ValueError, IndexError) as error:
        raise OSError(_reason(error)) from error


def _reason(error: Exception) -> str:
    """Returns TensorStore's message, without the places in its own source."""
    return str(error).partition(" [source locations=")[0].partition(" [tensorstore_spec=")[0]
