"""What can go wrong with a checkpoint. Only damage is a reason to fall back to an older one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MOST_LISTED = 10


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or read."""


class DamagedError(CheckpointError):
    """A checkpoint's files are not what was written."""


class MissingError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at a path."""


class ReplacedError(CheckpointError):
    """Another save took a checkpoint's place while it was being read."""


class MismatchError(CheckpointError, ValueError):
    """A checkpoint holds another model."""


class StorageError(CheckpointError, OSError):
    """The file system or object store refused: it is full, say, read-only or unreachable."""


def damaged(folder: object, *findings: str) -> DamagedError:
    return DamagedError(f"The checkpoint {folder} is damaged:{listed(findings)}")


def listed(findings: Sequence[str]) -> str:
    """Formats the end of a message: one finding on the same line, or the first few on lines of their own."""
    if len(findings) == 1:
        return f" {findings[0]}."
    more = [f"and {len(findings) - _MOST_LISTED} more"] if len(findings) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in [*findings[:_MOST_LISTED], *more])


@contextmanager
def storage_errors(action: str, path: object) -> Iterator[None]:
    """Turns an `OSError` into a `StorageError` that says what was being done."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot {action} {path}: {error}") from error
