import threading
from functools import partial

import pytest

from splitstep._checkpoint import parallel


@pytest.mark.parametrize("count", [0, 1, 2, 7, 129, 1000])
def test_runs_give_every_result_in_order(count):
    assert parallel.in_runs([partial(int, number) for number in range(count)]) == list(range(count))


def test_an_error_ends_the_other_runs_after_their_present_task(monkeypatch):
    """So Ctrl-C does not wait for hundreds of megabytes from an object store."""
    ran, hurried, in_parallel = [], threading.Event(), parallel.in_parallel

    def watched(tasks, threads, hurry):
        return in_parallel(tasks, threads, lambda: (hurry(), hurried.set()))

    monkeypatch.setattr(parallel, "in_parallel", watched)
    with pytest.raises(ZeroDivisionError):
        parallel.in_runs([lambda: 1 / 0, *[lambda: ran.append(hurried.wait(60))] * 1000])
    assert len(ran) <= parallel.THREADS
    assert all(ran)
