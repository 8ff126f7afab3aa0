"""What a keyed table must do: a dictionary of keys, and the plain loop on a table with a row for each key."""

from collections import Counter

import numpy as np

EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63), 2**31, -(2**31) - 1, 2**32, 2**32 + 1, 2**33 + 1, 7 << 60 | 1, 5]
KEYS = np.sort([*EXTREMES, *np.random.default_rng(0).integers(-(2**63), 2**63, 28).tolist()])


class Dictionary:
    """Each key's count and last step."""

    def __init__(self, admit=1, expire=None, padding=None):
        self.admit, self.expire, self.padding = admit, expire, padding
        self.known = {}
        self.step = self.admissions = self.expiries = 0

    @property
    def stored(self):
        return sorted(key for key, (count, _) in self.known.items() if count >= self.admit)

    @property
    def figures(self):
        rows = len(self.stored)
        counts = rows, len(self.known) - rows, self.admissions, self.expiries
        return dict(zip(("rows", "candidates", "admissions", "expiries"), counts, strict=True))

    def train_on(self, keys):
        self.step += 1
        for key, times in Counter(np.ravel(keys).tolist()).items():
            if key != self.padding:
                before = self.known.get(key, (0, 0))[0]
                self.known[key] = before + times, self.step
                self.admissions += before < self.admit <= before + times
        for key, (count, last_seen) in list(self.known.items()):
            if self.expire and self.step - last_seen >= self.expire:
                del self.known[key]
                self.expiries += count >= self.admit

    def lacks(self):
        """Which of `KEYS` have no row."""
        return ~np.isin(KEYS, np.array(self.stored, np.int64))


def batches(steps, seed=0, examples=6):
    """Some keys are common and some rare, so that they are admitted, expire and return at odd times."""
    rng = np.random.default_rng(seed)
    odds = rng.permutation(1 / np.arange(1, len(KEYS) + 1) ** 0.7)
    return [
        {
            "keys": rng.choice(KEYS, (examples, 2), p=odds / odds.sum()),
            "target": rng.standard_normal(examples, np.float32),
        }
        for _ in range(steps)
    ]


def numbered(batch):
    """The batch for a table whose row i is that of `KEYS[i]`."""
    return batch | {"keys": np.searchsorted(KEYS, batch["keys"])}
