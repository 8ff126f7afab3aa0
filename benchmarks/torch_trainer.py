"""The ctr workload as an `nn.Module` under `ss.torch.Trainer`, beside PyTorch's own ways to train it."""

from benchmarks.ctr.contestants import choose
from benchmarks.ctr.race import race
from benchmarks.harness import Row

# One race for each line: our contestants, each with those that it is compared to.
RACES = (
    {"module": ("plain-module", "fbgemm", "torchrec"), "module-26": ("plain-module-26",)},
    {"module-server": ("torch-rpc",)},
    {"module-adam": ("plain-module-adam",)},
)


def run() -> list[Row]:
    rows = []
    for pairs in RACES:
        contestants = choose(name for ours, peers in pairs.items() for name in (ours, *peers))
        results = race(contestants, rounds=3 if "module-adam" in pairs else 11)  # Plain Adam is slow.
        speeds = {name: result.examples_per_second for name, result in results.items()}
        rows += [
            Row(contestants[ours].label, speeds[ours], "examples/s", contestants[peer].label, speeds[peer])
            for ours, peers in pairs.items()
            for peer in peers
            if peer in speeds
        ]
    return rows
