"""Where a checkpoint's rows lie in storage, and the manifest file that records that. No I/O.

The file's first line is the SHA-256 of the rest. That holds for every format, so a changed byte in the
version is told apart from a newer version.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from splitstep._checkpoint import format_1
from splitstep._checkpoint.columns import CHECKSUM_BYTES, MOST_CHECKED_ROW_BYTES, Column, Volume
from splitstep._checkpoint.errors import CheckpointError, damaged
from splitstep._checkpoint.manifest import Entry, Json, LaggedTable, Manifest, dtype_named

FORMAT = 2
FILE_NAME = "splitstep-manifest.json"
MAX_BYTES = 2**30
GROUP_NAME = re.compile(r"arrays-[0-9a-f]{32}")
STEP_NAME = re.compile(r"step-([0-9]{9}|[1-9][0-9]{9,})")
IDS_IN_PAGE = 128
_VOLUME_NAME = re.compile(r"(rows|checks)-[0-9a-f]{16}")


@dataclass(frozen=True)
class StoredRows:
    """Rows of one stripe, in one column for each of several arrays.

    Attributes:
        incremental: Whether these are only the rows that differ from the checkpoint's base.
        ids: The rows' keys or numbers, sorted, in pages of `IDS_IN_PAGE`. The last id fills up the last page.
            None if these are all the numbered rows of the stripe.
        fences: The first id of each page.
    """

    stripe: int
    rows: int
    columns: Mapping[Entry, Column]
    incremental: bool = False
    ids: Column | None = None
    fences: Column | None = None

    def all_columns(self) -> Iterator[tuple[Entry, Column]]:
        """Yields every column, with the array that it serves."""
        index = [(next(iter(self.columns)), column) for column in (self.ids, self.fences) if column]
        for entry, column in [*self.columns.items(), *index]:
            yield entry, column
            if column.row_checks:
                yield entry, column.row_checks


@dataclass(frozen=True)
class Base:
    """A checkpoint of the same series that an incremental one builds on: the names of its two folders."""

    folder: str
    group: str


@dataclass(frozen=True)
class Contents:
    """All that a manifest file says.

    Attributes:
        group: The name of the folder with the arrays.
        bases: The checkpoints that this one needs, from the one before it back to a full one.
        nan: Whether a param has a NaN, or None if the checkpoint does not say.
    """

    manifest: Manifest
    group: str
    stored: tuple[StoredRows, ...]
    bases: tuple[Base, ...] = ()
    nan: bool | None = None

    @cached_property
    def by_stripe(self) -> dict[tuple[Entry, int], StoredRows]:
        return {(entry, stored.stripe): stored for stored in self.stored for entry in stored.columns}

    @cached_property
    def volumes(self) -> dict[str, Volume]:
        columns = (column for stored in self.stored for _, column in stored.all_columns())
        return {c.volume.name: c.volume for c in columns if not isinstance(c, format_1.ZarrColumn)}

    @property
    def nbytes(self) -> int:
        """The bytes of rows that this checkpoint holds itself."""
        return sum(column.rows * column.row_bytes for s in self.stored for _, column in s.all_columns())

    def gaps(self) -> Iterator[str]:
        """Yields each stripe of an array that the checkpoint lacks."""
        for entry in self.manifest.entries:
            for stripe in range(entry.stripes):
                stored = self.by_stripe.get((entry, stripe))
                if stored is None or (stored.incremental and not self.bases):
                    yield f"stripe {stripe} of {entry.name} was not written"


def encode(contents: Contents) -> bytes:
    manifest = contents.manifest
    numbers = {entry: number for number, entry in enumerate(manifest.entries)}
    fields = {
        "format": FORMAT,
        "step_count": int(manifest.step_count),
        "seed": int(manifest.seed),
        "trainer_steps": list(map(int, manifest.trainer_steps)),
        "extra": manifest.extra,
        "tables": manifest.tables,
        "keyed": dict(manifest.keyed),
        "aliases": dict(manifest.aliases),
        "frontend": manifest.frontend,
        "trainer_data": manifest.trainer_data,
        "lagged": [dataclasses.asdict(table) for table in manifest.lagged],
        "nan": contents.nan,
        "bases": [dataclasses.asdict(base) for base in contents.bases],
        "group": contents.group,
        "volumes": {
            v.name: {"bytes": v.nbytes, "file_bytes": v.file_bytes} for v in contents.volumes.values()
        },
        "arrays": [
            {key: getattr(entry, key) for key in ("part", "path", "shape", "stripes", "keyed")}
            | {"dtype": entry.dtype.name}
            for entry in manifest.entries
        ],
        "row_groups": [
            {"stripe": stored.stripe, "rows": stored.rows, "incremental": stored.incremental}
            | {"ids": _encode_column(stored.ids), "fences": _encode_column(stored.fences)}
            | {"columns": {numbers[entry]: _encode_column(c) for entry, c in stored.columns.items()}}
            for stored in contents.stored
        ],
    }
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    rest = ",\n".join(lines).encode() + b"\n}\n"
    data = _first_line(rest) + rest
    if len(data) > MAX_BYTES:
        raise CheckpointError(f"The manifest takes {len(data):,} bytes, of at most {MAX_BYTES:,}.")
    return data


def decode(data: bytes, folder: object) -> Contents:
    """Parses a manifest file of any format up to this release's. `folder` is for messages."""
    if not data.startswith(_first_line(data.partition(b"\n")[2])):
        raise damaged(folder, f"{FILE_NAME} does not match its checksum")
    try:
        fields = json.loads(data)
        if fields["format"] not in (1, 2):
            raise CheckpointError(
                f"The checkpoint {folder} has format {fields['format']!r}, and this release of splitstep "
                "reads formats 1 and 2. Upgrade splitstep."
            )
        contents = _decode_format_1(fields) if fields["format"] == 1 else _decode_format_2(fields)
        if gap := next(contents.gaps(), None):
            raise ValueError(gap)
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise damaged(folder, f"{FILE_NAME} is malformed ({error!r})") from error
    return contents


def _decode_format_1(fields: Json) -> Contents:
    entries = tuple(_decode_entry(leaf | {"stripes": len(leaf["crc32c"])}) for leaf in fields["leaves"])
    stored = (
        StoredRows(stripe, column.rows, {entry: column})
        for number, (entry, leaf) in enumerate(zip(entries, fields["leaves"], strict=True))
        for stripe, column in enumerate(format_1.columns_of(number, entry, leaf))
    )
    return Contents(_decode_manifest(fields, entries), _named(GROUP_NAME, fields["group"]), tuple(stored))


def _decode_format_2(fields: Json) -> Contents:
    entries = tuple(map(_decode_entry, fields["arrays"]))
    manifest = _decode_manifest(fields, entries)
    for table in manifest.lagged:
        if not manifest.by_name.keys() >= {
            *table.columns,
            ("last_step", table.path),
            ("history", table.history),
        }:
            raise ValueError(f"an array that catches up {table.path} is absent")
    volumes = {
        _named(_VOLUME_NAME, name): Volume(name, int(volume["bytes"]), max(1, int(volume["file_bytes"])))
        for name, volume in fields["volumes"].items()
    }

    def column(found: Json, rows: int, row_bytes: int) -> Column:
        volume, offset, (height, width) = volumes[found["volume"]], int(found["offset"]), found["chunk"]
        if not 0 <= offset <= volume.nbytes - rows * row_bytes:
            raise ValueError(f"a column lies outside {volume.name}")
        checks = found["row_checks"] and column(found["row_checks"], rows, CHECKSUM_BYTES)
        if checks and not 0 < row_bytes <= MOST_CHECKED_ROW_BYTES:
            raise ValueError(f"rows of {row_bytes} bytes have no checks")
        checksums = bytes.fromhex(found["crc32c"])
        return Column(volume, offset, rows, row_bytes, (int(height), int(width)), checksums, checks or None)

    def stored_rows(group: Json) -> StoredRows:
        stripe, rows, incremental = int(group["stripe"]), int(group["rows"]), bool(group["incremental"])
        arrays = {entries[int(number)]: found for number, found in group["columns"].items()}
        columns = {entry: column(found, rows, entry.row_bytes) for entry, found in arrays.items()}
        if incremental or next(iter(entry.keyed for entry in arrays), True):
            pages = -(-rows // IDS_IN_PAGE)
            index = column(group["ids"], pages, 8 * IDS_IN_PAGE), column(group["fences"], pages, 8)
            return StoredRows(stripe, rows, columns, incremental, *index)
        if any(rows != len(entry.stripe(stripe, entry.stripes)) for entry in arrays):
            raise ValueError(f"{rows} rows do not fit the shape of {next(iter(arrays)).name}")
        return StoredRows(stripe, rows, columns)

    return Contents(
        manifest,
        _named(GROUP_NAME, fields["group"]),
        tuple(map(stored_rows, fields["row_groups"])),
        tuple(Base(_named(STEP_NAME, b["folder"]), _named(GROUP_NAME, b["group"])) for b in fields["bases"]),
        bool(fields["nan"]),
    )


def _decode_manifest(fields: Json, entries: tuple[Entry, ...]) -> Manifest:
    return Manifest(
        int(fields["step_count"]),
        int(fields["seed"]),
        entries,
        tuple(map(dict, fields["extra"])),
        tuple(map(int, fields["trainer_steps"])),
        None if fields.get("tables") is None else tuple(map(str, fields["tables"])),
        tuple(
            LaggedTable(
                tuple((part, path) for part, path in table["columns"]),
                table["history"],
                int(table["first"]),
                table["quotient"] and (int(table["quotient"][0]), int(table["quotient"][1])),
            )
            for table in fields.get("lagged", ())
        ),
        dict(fields.get("keyed", {})),
        dict(fields.get("aliases", {})),
        dict(fields.get("frontend", {})),
        tuple(map(dict, fields.get("trainer_data", ()))),
    )


def _decode_entry(array: Json) -> Entry:
    if (dtype := dtype_named(array["dtype"])) is None:
        raise ValueError(f"unknown dtype {array['dtype']!r}")
    return Entry(
        array["part"], array["path"], array["shape"], dtype, int(array["stripes"]), bool(array.get("keyed"))
    )


def _encode_column(column: Column | None) -> dict[str, Any] | None:
    if column is None:
        return None
    return {
        "volume": column.volume.name,
        "offset": column.offset,
        "chunk": column.chunk,
        "crc32c": column.checksums.hex(),
        "row_checks": _encode_column(column.row_checks),
    }


def _named(pattern: re.Pattern[str], name: str) -> str:
    """Returns `name` if it is one that we give to files, so that a manifest cannot point anywhere else."""
    if not pattern.fullmatch(name):
        raise ValueError(f"{name!r} is no name for a file of a checkpoint")
    return name


def _first_line(rest: bytes) -> bytes:
    return b'{"sha256": "%s",\n' % hashlib.sha256(rest).hexdigest().encode()
