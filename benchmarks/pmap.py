"""The cost of a `pmap` call on four CPU devices, against `jax.pmap` and the release."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import splitstep as ss
from benchmarks.harness import Row, interleave, seconds_per_call
from benchmarks.report import table
from benchmarks.revisions import RELEASED, turns_at_release
from splitstep.testing import assert_close

DEVICES = 4


def add_up(arrays: list[jax.Array]) -> jax.Array:
    return jax.lax.psum(sum(arrays), "replicas")


def call_milliseconds(mapped: Callable[..., Any], arrays: list[Any], at_least: float) -> float:
    return 1e3 * seconds_per_call(lambda: mapped(arrays).block_until_ready(), at_least)


@contextlib.contextmanager
def turns(quick: bool, pmap: Callable[..., Any] = ss.pmap) -> Iterator[dict[str, Callable[[], float]]]:
    """For each case, a timer of one call in milliseconds. Each has been compiled and checked."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mapped, timers = pmap(add_up, "replicas"), {}
    spread = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "replicas"), jax.P("replicas"))
    for count in (200 if quick else 2000, 1):
        on_host = list(np.random.default_rng(0).integers(9, size=(count, DEVICES, 8)).astype(np.float32))
        for place, arrays in (("NumPy", on_host), ("device", jax.device_put(on_host, spread))):
            assert_close(mapped(arrays)[0], np.sum(on_host, axis=(0, 1)))
            case = f"pmap call, {count:,} {place} array{'s' * (count > 1)}"
            timers[case] = functools.partial(call_milliseconds, mapped, arrays, 0.05 if quick else 0.1)
    yield timers


def run(quick: bool = False) -> list[Row]:
    rows = []
    with (
        turns(quick) as ours,
        turns(quick, jax.pmap) as theirs,
        turns_at_release("benchmarks.pmap", quick) as released,
    ):
        for case in ours:
            peers = {"jax.pmap": theirs[case], RELEASED: functools.partial(released, case)}
            ms = interleave({"ours": ours[case], **peers}, rounds=3 if quick else 15)
            rows += [Row(case, ms["ours"], "ms", peer, ms[peer], lower_is_better=True) for peer in peers]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer arrays and rounds, to see that it runs")
    print(table(run(parser.parse_args().quick)))
