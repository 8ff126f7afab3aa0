"""The ctr workload in each layout, beside the peers that have that layout."""

from benchmarks.ctr.contestants import choose, everyone
from benchmarks.ctr.race import race
from benchmarks.harness import Row
from benchmarks.revisions import RELEASE

# One race for each layout: our contestants, each with those that it is compared to.
RACES = (
    {
        "one": ("jax", "jax-sparse", "torch", "fbgemm", "torchrec", "floor", f"one@{RELEASE}"),
        "one-fit": ("one",),
        "one-26": ("one",),
    },
    {
        "server": ("torch-rpc", "tensorflow", "floor", f"server@{RELEASE}"),
        "server-tcp": ("torch-rpc", "tensorflow"),
        "server-fit": ("server",),
    },
    {"async": ("torch-rpc-2", "tensorflow-2", f"async@{RELEASE}")},
)
CHARTED = ("one", "server", "async")


def run() -> list[Row]:
    speeds, starts = [], []
    for pairs in RACES:
        contestants = choose(name for ours, peers in pairs.items() for name in (ours, *peers))
        results = race(contestants)
        for ours, peers in pairs.items():
            case, result = contestants[ours].label, results[ours]
            speeds += [
                Row(
                    case,
                    result.examples_per_second,
                    "examples/s",
                    ("splitstep: " if peer in pairs else "") + contestants[peer].label,
                    results[peer].examples_per_second,
                )
                for peer in peers
                if peer in results
            ]
            if ours in CHARTED:
                seconds, peer = result.first_step_seconds, peers[0]
                theirs = contestants[peer].label, results[peer].first_step_seconds
                starts.append(
                    Row(f"{case}: launch to first step", seconds, "s", *theirs, lower_is_better=True)
                )
    return speeds + starts


def charted(rows: list[Row]) -> list[Row]:
    contestants = everyone()
    cases = {contestants[name].label for name in CHARTED}
    hidden = (contestants["floor"].label, "splitstep")
    return [row for row in rows if row.case in cases and not row.peer.startswith(hidden)]
