"""Finds the arrays that a user means by a name such as `"embed/item"` or `"embed/*"`.

An array's own path is its framework's: `['embed']['item']` or `.embed.weight` in JAX, and
`embed.item.weight` in PyTorch. That spelling always wins. Its keys joined by `/` name it too.
"""

import ast
import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TypeVar

T = TypeVar("T")
_JAX_KEY = re.compile(
    r"""\[(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]"""
    r"|\[<flat index (?P<index>\d+)>\]|\[(?P<other>[^\]]*)\]|\.(?P<attribute>[^.\[]+)"
)
_MOST_LISTED = 5


def short_name(path: str) -> str:
    """Return the keys of a JAX or PyTorch path joined by `/`, such as `embed/item`."""
    if not path.startswith(("[", ".")):
        return path.replace(".", "/")
    keys = (
        ast.literal_eval(key["text"]) if key["text"] else key["index"] or key["other"] or key["attribute"]
        for key in _JAX_KEY.finditer(path)
    )
    return "/".join(key or "" for key in keys)


class PathIndex:
    """Resolves users' names to positions in a list of paths.

    Each method takes the name of the user's `option`, for its errors, in which an array is called a `noun`.

    Example:
        >>> PathIndex(["['embed']['item']", "['embed']['user']", "['w']"]).select(["embed/*"], "lazy")
        frozenset({0, 1})
    """

    def __init__(self, paths: Iterable[str], noun: str = "param") -> None:
        self._paths = list(paths)
        self._noun = noun
        self._exact = {path: number for number, path in enumerate(self._paths)}

    def find(self, name: str, option: str) -> int:
        """Return the position of the one array called `name`, in which `*` is an ordinary character."""
        _require_text(name, option)
        if name in self._exact:
            return self._exact[name]
        found = self._short.get(name) or self._unboxed.get(name)
        if not found:
            raise self._no_match(name, option)
        if len(found) > 1:
            paths = " and ".join(self._paths[number] for number in found[:_MOST_LISTED])
            raise ValueError(f"{option} lists {name!r}, which matches {paths}. Write the one that you mean.")
        return found[0]

    def match(self, name: str, option: str) -> list[int]:
        """Return the positions, at least one, of the arrays that `name` matches. `*` matches any text."""
        _require_text(name, option)
        if not self._is_pattern(name):
            return [self.find(name, option)]
        pattern = re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", name)))
        found = {number for path, number in self._exact.items() if pattern.match(path)}
        for names in (self._short, self._unboxed):
            found.update(number for short in filter(pattern.match, names) for number in names[short])
        if not found:
            raise self._no_match(name, option)
        return sorted(found)

    def select(self, names: Iterable[str], option: str) -> frozenset[int]:
        """Return the positions of the arrays that any of `names` matches."""
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise TypeError(f'{option} must be a list of paths, such as ["embed/item"], not {names!r}.')
        return frozenset(number for name in names for number in self.match(name, option))

    def assign(self, settings: Mapping[str, T], option: str) -> dict[int, T]:
        """Return the setting of each array that a key of `settings` matches, by position.

        A name without `*` overrides one with it. Other names that disagree about an array are an error.
        """
        if not isinstance(settings, Mapping):
            raise TypeError(f"{option} must be a dict with paths as its keys, not {settings!r}.")
        by_pattern: dict[int, str] = {}
        by_name: dict[int, str] = {}
        matches = {name: self.match(name, option) for name in settings}
        for name in sorted(settings, key=self._is_pattern):
            chosen = by_pattern if self._is_pattern(name) else by_name
            for number in matches[name]:
                if chosen is by_pattern and number in by_name:
                    continue
                other = chosen.setdefault(number, name)
                if settings[other] != settings[name]:
                    raise ValueError(
                        f"{option} gives {self._paths[number]} two settings: "
                        f"{settings[other]!r} as {other!r}, and {settings[name]!r} as {name!r}."
                    )
        return {number: settings[name] for number, name in sorted((by_pattern | by_name).items())}

    def _is_pattern(self, name: str) -> bool:
        return "*" in name and name not in self._exact

    @cached_property
    def _short(self) -> dict[str, list[int]]:
        return _by_short_name(enumerate(self._paths))

    @cached_property
    def _unboxed(self) -> dict[str, list[int]]:
        """The positions of Flax's variables, by their short names without the final `value`.

        Flax keeps a variable's array in an attribute `value`, which users never write.
        """
        boxed = [(number, path) for number, path in enumerate(self._paths) if path.endswith("].value")]
        return _by_short_name((number, path.removesuffix(".value")) for number, path in boxed)

    def _no_match(self, name: str, option: str) -> ValueError:
        keys = "/".join(re.findall(r"[^][.'/]+", name))
        nearest = difflib.get_close_matches(keys, self._short, _MOST_LISTED, cutoff=0)
        hint = f"The nearest are {', '.join(map(repr, nearest))}." if nearest else "There is none."
        return ValueError(f"{option} lists {name!r}, which matches no {self._noun}. {hint}")


def _by_short_name(paths: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, path in paths:
        numbers.setdefault(short_name(path), []).append(number)
    return numbers


def _require_text(name: object, option: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f'{option} takes paths, such as "embed/item", not {name!r}.')
