"""What a checkpoint holds, and the JSON file that says so. No I/O.

The file's first line is the SHA-256 of the rest. That holds for every format to come, so a changed
byte in the version is told apart from a newer version.
"""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from splitstep._checkpoint.errors import CheckpointError, damaged

FORMAT = 1
FILE_NAME = "splitstep-manifest.json"
MAX_BYTES = 2**30
PARTS = ("params", "state", "opt_state")
GROUP_NAME = re.compile(r"arrays-[0-9a-f]{32}")
CHECKSUM_BYTES = 4

ZARR_DTYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_NARROW_DTYPE = re.compile(r"float[468]_\w+|u?int[124]")


@dataclass(frozen=True)
class Entry:
    """One array. It has `stripes` independent writers, of which writer j gives rows `j::stripes`."""

    part: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stripes: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.part not in PARTS or not isinstance(self.path, str):
            raise ValueError(f"{self.name} is in none of the parts {PARTS}.")
        if not self.dtype.isnative or _dtype_named(self.dtype.name) is None:
            raise ValueError(f"{self.name} has dtype {self.dtype}, which a checkpoint cannot hold.")
        if self.stripes < 1 or min(self.shape, default=0) < 0:
            raise ValueError(f"{self.name} cannot have shape {self.shape} and {self.stripes} stripes.")

    @property
    def name(self) -> str:
        return f"{self.part}{self.path}"

    @property
    def type(self) -> str:
        return describe(self.shape, self.dtype)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    def rows_of(self, stripe: int, stripes: int, array: np.ndarray[Any, Any]) -> range:
        """The rows of a stripe, after checking that `array` is of that stripe's shape and dtype."""
        if not 0 <= stripe < stripes:
            raise ValueError(f"{self.name} has no stripe {stripe} of {stripes}.")
        rows = range(stripe, self.rows, stripes)
        shape = (len(rows), *self.shape[1:])
        whole = stripes == 1 and array.shape == self.shape
        if array.dtype != self.dtype or not (whole or array.shape == shape):
            raise ValueError(
                f"Stripe {stripe} of {stripes} of {self.name} is {describe(shape, self.dtype)}, "
                f"not {describe(array.shape, array.dtype)}."
            )
        return rows


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds, but for the arrays' values.

    `extra` and `trainer_steps` have one item per trainer. `tables` has the paths of the params that the job
    treats as tables, or is None if the checkpoint does not say.
    """

    step_count: int
    seed: int
    entries: tuple[Entry, ...]
    extra: tuple[dict[str, Any], ...] = ()
    trainer_steps: tuple[int, ...] = ()
    tables: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for (part, path), count in Counter((entry.part, entry.path) for entry in self.entries).items():
            if count > 1:
                raise ValueError(f"{count} leaves have the path {part}{path}, which must name only one.")


@dataclass(frozen=True)
class Stored:
    """How an entry lies on disk: the rows and columns of a chunk, and per stripe its chunks' checksums."""

    chunk: tuple[int, int]
    checksums: tuple[bytes, ...]


@dataclass(frozen=True)
class Contents:
    """All that the file says. `group` is the folder of the arrays; `stored` is aligned with the entries."""

    manifest: Manifest
    group: str
    stored: tuple[Stored, ...]


def describe(shape: tuple[int, ...], dtype: Any) -> str:
    return f"{np.dtype(dtype)}[{', '.join(map(str, shape))}]"


def chunk_counts(entry: Entry, chunk: tuple[int, int], stripe: int) -> tuple[int, int]:
    """How many chunks a stripe has, down and across."""
    return -(-len(range(stripe, entry.rows, entry.stripes)) // chunk[0]), -(-entry.columns // chunk[1])


def copy_extra(extra: dict[str, Any], trainer: int) -> dict[str, Any]:
    """`extra` as it will be restored. Refuses what JSON would lose or change, but for tuples."""
    try:
        if not isinstance(extra, dict):
            raise TypeError(f"it is a {type(extra).__name__}")
        copy: dict[str, Any] = json.loads(json.dumps(extra))
        for key in _keys(extra):
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a string")
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"The `extra` of trainer {trainer} must be a JSON dict: {error}.") from error
    return copy


def encode(contents: Contents) -> bytes:
    manifest = contents.manifest
    fields = {
        "format": FORMAT,
        "step_count": int(manifest.step_count),
        "seed": int(manifest.seed),
        "trainer_steps": list(map(int, manifest.trainer_steps)),
        "extra": manifest.extra,
        **({} if manifest.tables is None else {"tables": manifest.tables}),
        "group": contents.group,
        "leaves": [
            {
                "part": entry.part,
                "path": entry.path,
                "shape": entry.shape,
                "dtype": entry.dtype.name,
                "chunk": stored.chunk,
                "crc32c": [checksums.hex() for checksums in stored.checksums],
            }
            for entry, stored in zip(manifest.entries, contents.stored, strict=True)
        ],
    }
    rest = json.dumps(fields, indent=1).removeprefix("{\n").encode() + b"\n"
    data = _first_line(rest) + rest
    if len(data) > MAX_BYTES:
        raise CheckpointError(f"The manifest takes {len(data):,} bytes, of at most {MAX_BYTES:,}.")
    return data


def decode(data: bytes, folder: Path) -> Contents:
    rest = data.partition(b"\n")[2]
    if not data.startswith(_first_line(rest)):
        raise damaged(folder, f"{FILE_NAME} does not match its checksum")
    try:
        fields = json.loads(data)
        if fields["format"] != FORMAT:
            raise CheckpointError(
                f"The checkpoint {folder} has format {fields['format']!r}, and this release of splitstep "
                f"reads format {FORMAT}. Upgrade splitstep."
            )
        if not GROUP_NAME.fullmatch(fields["group"]):
            raise ValueError(f"{fields['group']!r} is no name for a group")
        leaves = [_decode_leaf(leaf) for leaf in fields["leaves"]]
        manifest = Manifest(
            int(fields["step_count"]),
            int(fields["seed"]),
            tuple(entry for entry, _ in leaves),
            tuple(map(dict, fields["extra"])),
            tuple(map(int, fields["trainer_steps"])),
            tuple(map(str, fields["tables"])) if "tables" in fields else None,
        )
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(folder, f"{FILE_NAME} is malformed ({error!r})") from error
    return Contents(manifest, fields["group"], tuple(stored for _, stored in leaves))


def _decode_leaf(leaf: dict[str, Any]) -> tuple[Entry, Stored]:
    if (dtype := _dtype_named(leaf["dtype"])) is None:
        raise ValueError(f"unknown dtype {leaf['dtype']!r}")
    entry = Entry(leaf["part"], leaf["path"], leaf["shape"], dtype, len(leaf["crc32c"]))
    rows, columns = map(int, leaf["chunk"])
    stored = Stored((rows, columns), tuple(map(bytes.fromhex, leaf["crc32c"])))
    if min(stored.chunk) < 1 or any(
        len(checksums) != CHECKSUM_BYTES * math.prod(chunk_counts(entry, stored.chunk, stripe))
        for stripe, checksums in enumerate(stored.checksums)
    ):
        raise ValueError(f"the chunks of {entry.name} do not fit its shape")
    return entry, stored


def _dtype_named(name: str) -> np.dtype[Any] | None:
    if name in ZARR_DTYPES or (_NARROW_DTYPE.fullmatch(name) and hasattr(ml_dtypes, name)):
        return np.dtype(name)
    return None


def _first_line(rest: bytes) -> bytes:
    return b'{"sha256": "%s",\n' % hashlib.sha256(rest).hexdigest().encode()


def _keys(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _keys(item)
