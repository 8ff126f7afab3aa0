"""The checkpoint format: rows to and from storage, in any layout. docs/checkpoint-format.md specifies it.

| Module | Its job |
|---|---|
| `manifest` | What a checkpoint holds, in the job's terms |
| `writing` | A save: begin, write from any number of processes, commit |
| `reading` | `CheckpointReader`: a checkpoint's arrays by part and path |
| `keyed` | A keyed table's keys, less the expired, and what each reads |
| `chain` | Reads rows as they were saved, through the links of an incremental checkpoint |
| `row_index` | Finds the link that has the newest copy of a row |
| `contents` | Where the rows lie, and the manifest file |
| `columns` | Rows as bytes, and their checksums |
| `format_1` | The zarr chunks of the first format |
| `folders` | The life of one checkpoint's folder |
| `series`, `pruning` | The folders of a series, rolling back, and which checkpoints stay |
| `storage`, `object_store` | One interface to file systems, S3 and GCS |
| `following` | Keeps a checkpoint open while its series grows and is pruned |
| `matching` | Which arrays of a new model a warm start takes from a checkpoint |
| `export` | A checkpoint as a safetensors file |
| `extra`, `errors`, `parallel` | Copies of `extra`, the errors, and a thread pool |
"""

from splitstep._checkpoint.contents import FILE_NAME, Base, Contents
from splitstep._checkpoint.errors import (
    CheckpointError,
    DamagedError,
    MismatchError,
    MissingError,
    ReplacedError,
)
from splitstep._checkpoint.extra import copy_extra
from splitstep._checkpoint.folders import AnyPath, locate, mark, unmark, visible
from splitstep._checkpoint.manifest import PARTS, Entry, LaggedTable, Manifest
from splitstep._checkpoint.pruning import newest_without_nan, prune
from splitstep._checkpoint.reading import CheckpointReader, open_checkpoint
from splitstep._checkpoint.series import RollBack, list_series, step_path
from splitstep._checkpoint.storage import Location
from splitstep._checkpoint.writing import (
    PendingCheckpoint,
    RowGroup,
    WriteResult,
    begin,
    commit,
    discard,
    prepare,
    write,
)

__all__ = [
    "FILE_NAME",
    "PARTS",
    "AnyPath",
    "Base",
    "CheckpointError",
    "CheckpointReader",
    "Contents",
    "DamagedError",
    "Entry",
    "LaggedTable",
    "Location",
    "Manifest",
    "MismatchError",
    "MissingError",
    "PendingCheckpoint",
    "ReplacedError",
    "RollBack",
    "RowGroup",
    "WriteResult",
    "begin",
    "commit",
    "copy_extra",
    "discard",
    "list_series",
    "locate",
    "mark",
    "newest_without_nan",
    "open_checkpoint",
    "prepare",
    "prune",
    "step_path",
    "unmark",
    "visible",
    "write",
]
