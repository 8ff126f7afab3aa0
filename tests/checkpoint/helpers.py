import math

import numpy as np

from splitstep import _checkpoint as ck


def random_array(shape, dtype="float32", seed=0):
    """Any bits at all, NaNs included."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    data = rng.integers(0, 2 if dtype.kind == "b" else 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def manifest_of(params, stripes=1, step=0, extra=({},), **fields):
    entries = tuple(
        ck.Entry("params", name, array.shape, array.dtype, stripes if array.ndim else 1)
        for name, array in params.items()
    )
    return ck.Manifest(step, 7, entries, extra, (step,) * len(extra), **fields)


def write_params(pending, manifest, params, changed=None):
    """Has one writer for each stripe. Of the arrays in `changed`, only those rows are written."""

    def group(entry, stripe):
        array = params[entry.path]
        if entry.path not in (changed or ()):
            return ck.RowGroup(stripe, {entry: array[stripe :: entry.stripes] if entry.shape else array})
        ids = np.unique(changed[entry.path]).astype(int)
        ids = ids[ids % entry.stripes == stripe]
        return ck.RowGroup(stripe, {entry: array[ids]}, ids, incremental=True)

    writers = max((entry.stripes for entry in manifest.entries), default=0)
    return [
        ck.write(pending, [group(entry, stripe) for entry in manifest.entries if stripe < entry.stripes])
        for stripe in range(writers)
    ]


def stage(path, params, base=None, changed=None, **options):
    """Does all of a save but its commit."""
    pending, manifest = ck.begin(path), manifest_of(params, **options)
    try:
        results = write_params(pending, manifest, params, changed)
        return pending, ck.prepare(pending, manifest, results, base)
    except BaseException:
        ck.discard(pending)
        raise


def save(path, params, **options):
    ck.commit(*stage(path, params, **options))
    return ck.open_checkpoint(path)


def steps_in(root):
    return [int(path.name.removeprefix("step-")) for path in ck.list_series(root)][::-1]


def params_at(step, rows=6):
    rng = np.random.default_rng(step)
    return {"['w']": rng.random((rows, 4), np.float32), "['b']": np.array(rng.random(), np.float32)}


def assert_same_bits(actual, expected):
    def bits(arrays):
        return {name: (array.shape, array.dtype, array.tobytes()) for name, array in arrays.items()}

    assert bits(actual) == bits(expected)


def files_in(folder):
    """Every file below a folder, in any storage."""
    below = [ck.locate(folder) / name for name in sorted(ck.locate(folder).names())]
    return [file for path in below for file in ([path] if path.is_file() else files_in(path))]


def flip(file, offset):
    data = bytearray(file.read(2**30))
    data[offset] ^= 1
    file.write(bytes(data))


def damage(folder, path, stripe=0):
    """Flips a bit in the first row that a checkpoint has of a stripe of `params{path}`. Twice mends it."""
    saved = ck.open_checkpoint(folder)
    entry = saved.entry("params", path)
    column = saved.contents.by_stripe[entry, stripe].columns[entry]
    number, offset = divmod(column.offset, column.volume.file_bytes)
    flip(saved.path / saved.contents.group / column.volume.file(number), offset)
