"""Sums up the latest figures of every process, for the views."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from splitstep._cluster.settings import COORDINATOR
from splitstep._spec.key_counts import describe_counts, total_counts

PHASES = ("compute", "waiting", "transfer", "compiling")
# Shares of time are taken over this many reports, so that they show the present and not the start-up.
_REPORTS_KEPT = 10


class Figures:
    """Each trainer's recent progress reports and each server's last one."""

    def __init__(self) -> None:
        self.trainers: dict[str, deque[Mapping[str, Any]]] = {}
        self.servers: dict[str, Mapping[str, Any]] = {}

    def update(self, worker: str, stats: Mapping[str, Any]) -> None:
        if "step" in stats:
            self.trainers.setdefault(worker, deque([{}], _REPORTS_KEPT)).append(stats)
        elif worker != COORDINATOR:
            self.servers[worker] = stats

    def shares(self, *trainers: str) -> dict[str, float]:
        """Return the share of these trainers' recent time that went to each phase."""
        seconds = dict.fromkeys(PHASES, 0.0)
        for trainer in trainers:
            reports = self.trainers[trainer]
            first, last = reports[0].get("seconds", {}), reports[-1].get("seconds", {})
            # Totals start again with each Trainer of a script.
            if any(last.get(phase, 0.0) < first.get(phase, 0.0) for phase in PHASES):
                first = {}
            for phase in PHASES:
                seconds[phase] += last.get(phase, 0.0) - first.get(phase, 0.0)
        total = sum(seconds.values()) or 1.0
        return {phase: part / total for phase, part in seconds.items()}

    def keyed_tables(self) -> dict[str, dict[str, int]]:
        """Each keyed table's figures, by a path that is safe to print. Trainers' own copies count once."""
        first = [reports[-1] for reports in self.trainers.values()][:1]
        totals = total_counts(stats.get("keyed", {}) for stats in [*first, *self.servers.values()])
        return {path if path.isprintable() else ascii(path): counts for path, counts in totals.items()}

    def headline(self) -> str:
        latest = [reports[-1] for reports in self.trainers.values()]
        newest = max(latest, key=lambda stats: stats["step"])
        rate = sum(stats["examples_per_second"] for stats in latest)
        loss = "" if newest["loss"] is None else f"  loss {format_loss(newest['loss'])}"
        return f"step {newest['step']:,}{loss}  {rate:,.0f} examples/s"

    def line(self) -> str:
        """Return all the figures as one line, for a log."""
        parts = []
        if self.trainers:
            shares = self.shares(*self.trainers)
            parts += [self.headline(), " ".join(f"{phase} {share:.0%}" for phase, share in shares.items())]
        if self.servers:
            busy, compiling, memory = (
                max(stats.get(name, 0) for stats in self.servers.values())
                for name in ("busy", "compiling", "memory_bytes")
            )
            parts.append(f"servers up to {busy:.0%} busy, {compiling:.0%} compiling, {format_bytes(memory)}")
        if keyed := total_counts({"": counts} for counts in self.keyed_tables().values()):
            parts.append(f"keyed tables: {describe_counts(keyed[''])}")
        return " | ".join(parts)


def format_loss(loss: float | None) -> str:
    return "" if loss is None else f"{loss:.5g}"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
