"""The ctr workload under Adam: exact by catching rows up, lazy, and exact by updating every row."""

from benchmarks.ctr.contestants import choose
from benchmarks.ctr.race import race
from benchmarks.ctr.workload import EXAMPLES
from benchmarks.harness import Row
from benchmarks.revisions import RELEASE

PEERS = {"lazy-adam": "lazy Adam", f"adam@{RELEASE}": f"release {RELEASE}, which updates every row"}


def run() -> list[Row]:
    results = race(choose(["adam", *PEERS]))
    ms = {name: 1e3 * EXAMPLES / result.examples_per_second for name, result in results.items()}
    return [Row("Exact Adam: a step", ms["adam"], "ms", peer, ms[name], True) for name, peer in PEERS.items()]
