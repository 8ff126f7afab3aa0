"""The figures that shards report for keyed tables. The launcher shows them, so this loads no NumPy."""

from collections import Counter
from collections.abc import Iterable, Mapping


def total_counts(shards: Iterable[Mapping[str, Mapping[str, int]]]) -> dict[str, dict[str, int]]:
    """Adds up several shards' figures for each keyed table."""
    totals: dict[str, Counter[str]] = {}
    for tables in shards:
        for path, counts in tables.items():
            totals.setdefault(path, Counter()).update(counts)
    return {path: dict(counts) for path, counts in totals.items()}


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
