"""The arguments of the scripts that `tests.launch.losses` strikes, and the gate by which it paces them."""

import argparse
import time
from pathlib import Path

import splitstep as ss

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, help="of each trainer")
parser.add_argument("--gate", type=Path, help="a file whose size is the last step that may be made")
parser.add_argument("--checkpoint", type=Path)
parser.add_argument("--every", type=int, default=8)
parser.add_argument("--background", action="store_true", help="and incremental")
parser.add_argument("--keyed", action="store_true")
parser.add_argument("--fit", action="store_true")
parser.add_argument("--staleness", type=int)
options = parser.parse_args()

checkpoint = options.checkpoint and ss.Checkpoint(
    options.checkpoint, options.every, keep=2, background=options.background, incremental=options.background
)


def await_gate(step):
    while options.gate and options.gate.stat().st_size < step:
        time.sleep(0.01)


def steps_from(done):
    """Yields the count of steps done before each further one, and waits once more after the last."""
    print(f"from {done}")
    for step in range(done, options.steps):
        await_gate(step + 1)
        yield step
    await_gate(options.steps + 1)
