import pytest
import tensorstore as ts

from splitstep import _checkpoint as ck
from splitstep._checkpoint import columns, object_store, writing


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 64)
    monkeypatch.setattr(writing, "SMALLEST_CHECKED_BYTES", 1)


@pytest.fixture
def bucket(monkeypatch):
    """An object store in this process's memory, with small objects. Nothing is sent anywhere."""
    store = ts.KvStore.open("memory://").result()
    monkeypatch.setattr(object_store, "open_bucket", lambda *_: store)
    monkeypatch.setattr(object_store, "OBJECT_BYTES", 1000)
    return ck.locate("s3://bucket/run")


@pytest.fixture(params=["folder", "object store"])
def root(request, tmp_path):
    """A place for checkpoints, in each kind of storage."""
    return ck.locate(tmp_path / "run") if request.param == "folder" else request.getfixturevalue("bucket")
