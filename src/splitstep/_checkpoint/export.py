"""Writes a checkpoint's params, and its state if asked, as a safetensors file.

The safetensors library wants every array in memory at once, so we stream the format ourselves: the
length of a JSON header, the header, and the arrays' bytes with no gaps.
"""

import json
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splitstep._checkpoint.contents import FILE_NAME, GROUP_NAME
from splitstep._checkpoint.errors import CheckpointError, storage_errors
from splitstep._checkpoint.manifest import Entry
from splitstep._checkpoint.reading import CheckpointReader
from splitstep._checkpoint.storage import LocalPath
from splitstep._spec.arrays import NDArray

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def exported_entries(saved: CheckpointReader, state: bool) -> dict[str, Entry]:
    """Returns the arrays that an export holds, by the names of their tensors.

    A PyTorch model's are those of its `state_dict`, buffers included. Of a JAX model, params are named by
    their paths, and `state` has "state" before them.
    """
    manifest = saved.manifest
    tensors = {entry.path: entry for entry in saved.entries("params")}
    if manifest.frontend.get("framework") == "torch":
        skipped = manifest.frontend.get("non_persistent", ())
        tensors |= {entry.path: entry for entry in saved.entries("state") if entry.path not in skipped}
    elif state:
        tensors |= {entry.name: entry for entry in saved.entries("state")}
    return tensors | {alias: tensors[path] for alias, path in manifest.aliases.items() if path in tensors}


def export(saved: CheckpointReader, tensors: Mapping[str, Entry], file: Path) -> None:
    """Writes arrays under the given names. `file` appears, or is replaced, only once it is whole."""
    # Widest first, so that every tensor is aligned.
    written = sorted(_tensors(saved, tensors), key=lambda tensor: -tensor.entry.dtype.itemsize)
    header = _header(written, saved.manifest.step_count)
    file = Path(os.path.realpath(file))
    prefix = f".splitstep-export-{zlib.crc32(os.fsencode(file.name)):08x}-"
    unfinished = file.parent / f"{prefix}{uuid.uuid4().hex}"
    with storage_errors("write", file):
        if file.exists() and not file.is_file():
            raise CheckpointError(f"Cannot write {file}: it is not a regular file.")
        if file.name == FILE_NAME or any(GROUP_NAME.fullmatch(folder.name) for folder in file.parents):
            raise CheckpointError(f"Cannot write {file}: it is part of a checkpoint.")
        if not file.parent.is_dir():
            raise CheckpointError(f"Cannot write {file}: there is no folder {file.parent}.")
        for remains in file.parent.glob(f"{prefix}*"):  # Of an export to this file that was killed.
            remains.unlink(missing_ok=True)
        try:
            with unfinished.open("xb") as stream:
                stream.write(len(header).to_bytes(8, "little") + header)
                for tensor in written:
                    for piece in tensor.pieces:
                        stream.write(piece.view(np.uint8).data)
                stream.flush()
                os.fsync(stream.fileno())
            unfinished.replace(file)
            LocalPath(str(file.parent)).sync()
        finally:
            unfinished.unlink(missing_ok=True)


class _Tensor(NamedTuple):
    name: str
    entry: Entry  # With the tensor's shape and dtype.
    pieces: Iterable[NDArray]


def _tensors(saved: CheckpointReader, entries: Mapping[str, Entry]) -> Iterator[_Tensor]:
    for name, entry in entries.items():
        if not entry.keyed:
            yield _Tensor(name, entry, saved.pieces(entry))
            continue
        table = saved.keyed_table(entry)
        keys, shape = table.keys, (len(table.keys), *entry.shape[1:])
        yield _Tensor(f"{name}.keys", Entry(entry.part, entry.path, keys.shape, keys.dtype), [keys])
        yield _Tensor(
            f"{name}.values", Entry(entry.part, entry.path, shape, entry.dtype), table.pieces(entry)
        )


def _header(tensors: Iterable[_Tensor], step_count: int) -> bytes:
    fields: dict[str, Any] = {"__metadata__": {"step_count": str(step_count)}}
    offset = 0
    for name, entry, _ in tensors:
        if entry.dtype.name not in _DTYPES:
            raise CheckpointError(f"Cannot export {entry.name}: safetensors has no {entry.dtype}.")
        span = [offset, offset := offset + entry.nbytes]
        fields[name] = {"dtype": _DTYPES[entry.dtype.name], "shape": entry.shape, "data_offsets": span}
    header = json.dumps(fields, separators=(",", ":")).encode()
    return header + b" " * (-len(header) % 8)
