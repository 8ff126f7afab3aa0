"""What every benchmark shares. A benchmark is a module with `run() -> list[Row]`."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    """One of our figures, beside a peer's from the same run if there is one."""

    case: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    lower_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        """How many times as good as the peer we are."""
        if self.theirs is None or not self.theirs or not self.ours:
            return None
        return self.theirs / self.ours if self.lower_is_better else self.ours / self.theirs


def interleave(contestants: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, float]:
    """Each contestant's median figure. They take turns, so a noisy moment is shared among them."""
    names = list(contestants)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            figures[name].append(contestants[name]())
    return {name: statistics.median(values) for name, values in figures.items()}


def seconds_per_call(call: Callable[[], object], at_least: float = 0.3) -> float:
    """The mean time of `call`, which must wait for its own result, over `at_least` seconds."""
    calls, start = 0, time.perf_counter()
    while True:
        call()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= at_least:
            return elapsed / calls


def anonymous_megabytes() -> float:
    """This process's resident memory, without the pages of files, which the system can take back."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6
