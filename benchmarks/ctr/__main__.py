"""A short race between a few contestants: `python -m benchmarks.ctr one one@HEAD~1 fbgemm floor`."""

import argparse
import signal
import sys

from benchmarks.ctr.contestants import choose, everyone
from benchmarks.ctr.race import race


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ctr", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME[@REVISION]", help=", ".join(everyone()))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.25, help="of a turn")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    results = race(choose(options.names), options.rounds, options.seconds)
    last = [*results.values()][-1].examples_per_second
    for name, result in results.items():
        print(
            f"{name:<16} {result.examples_per_second:>9,.0f} examples/s "
            f"{result.examples_per_second / last:6.2f}x   first step at {result.first_step_seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
