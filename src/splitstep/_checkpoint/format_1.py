"""Reads the arrays of format 1, in which each is a zarr3 array of shape (ceil(rows / k), k, columns).

A chunk is one file, lies within one of the k stripes, is padded to full size and ends in its CRC-32C.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from splitstep._checkpoint.columns import (
    CHECKSUM_BYTES,
    BadFileError,
    ChunkIndex,
    Column,
    Volume,
    VolumeFiles,
    crc32c,
)
from splitstep._checkpoint.manifest import DTYPES, Entry, Json
from splitstep._spec.arrays import NDArray

_MOST_METADATA_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class ZarrColumn(Column):
    """One stripe of an array of format 1. `volume` only names the array's folder."""

    stripe: int
    metadata: Json

    def read_chunk(self, files: VolumeFiles, index: ChunkIndex, out: NDArray | None = None) -> NDArray:
        name, size = f"{self.volume.name}/c.{index[0]}.{self.stripe}.{index[1]}", math.prod(self.chunk)
        with files.reading(name) as file:
            data = np.frombuffer(file.read(2 * (size + CHECKSUM_BYTES)), np.uint8)
        if len(data) != size + CHECKSUM_BYTES:
            raise BadFileError(f"{name} has {len(data):,} bytes instead of {size + CHECKSUM_BYTES:,}")
        if data[size:].tobytes() != self.checksum(index):
            raise BadFileError(f"{name} does not have the checksum that the manifest gives for it")
        if crc32c(data[:size]) != self.checksum(index):
            raise BadFileError(f"{name} does not match its checksum")
        height, width = self.chunk_shape(index)
        return data[:size].reshape(self.chunk)[:height, :width]

    def check_metadata(self, files: VolumeFiles) -> None:
        name = f"{self.volume.name}/zarr.json"
        with files.reading(name) as file, suppress(ValueError):
            if self.stripe or json.loads(file.read(_MOST_METADATA_BYTES)) == self.metadata:
                return
        raise BadFileError(f"{name} does not match the manifest")


def columns_of(number: int, entry: Entry, leaf: Json) -> Iterator[ZarrColumn]:
    """Yields the stripes of the array that the manifest lists as `leaves[number]`."""
    height, width = map(int, leaf["chunk"])
    dtype = entry.dtype if entry.dtype.name in DTYPES else np.dtype(np.uint8)
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [-(-entry.rows // entry.stripes), entry.stripes, math.prod(entry.shape[1:])],
        "data_type": dtype.name,
        "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [height, 1, width]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    for stripe, checksums in enumerate(leaf["crc32c"]):
        yield ZarrColumn(
            Volume(str(number), 0, 1),
            0,
            len(entry.stripe(stripe, entry.stripes)),
            entry.row_bytes,
            (height, width * dtype.itemsize),
            bytes.fromhex(checksums),
            stripe=stripe,
            metadata=metadata,
        )
