"""Users' names for params."""

import random

import pytest

from splitstep._spec.paths import PathIndex, short_name

JAX = ["['embed']['item']", "['embed']['user']", ".mlp.layers[0].weight", "['a/b']['c']", "['a']['b/c']"]
TORCH = ["embed.item.weight", "embed.user.weight", "mlp.0.weight"]
NNX = ["['embed']['embedding'].value", "['out']['kernel'].value"]


@pytest.mark.parametrize(
    ("paths", "name", "expected"),
    [
        (JAX, "embed/item", [0]),
        (JAX, "['embed']['user']", [1]),
        (JAX, "mlp/layers/0/weight", [2]),
        (JAX, "embed/*", [0, 1]),
        (JAX, "['embed']*", [0, 1]),
        (JAX, "*", [0, 1, 2, 3, 4]),
        (JAX, "a/b/c*", [3, 4]),
        (JAX, "['a']['b/c']", [4]),
        (TORCH, "embed.item.weight", [0]),
        (TORCH, "embed/user/weight", [1]),
        (TORCH, "embed.*", [0, 1]),
        (NNX, "embed/embedding", [0]),
        (NNX, "embed/embedding/value", [0]),
        (NNX, "*/kernel", [1]),
        (["['*']", "['b']"], "['*']", [0]),
        (["['a?']", "['ab']"], "a?*", [0]),
        (["[<flat index 1>][7]"], "1/7", [0]),
        ([""], "", [0]),
    ],
)
def test_a_name_matches(paths, name, expected):
    assert PathIndex(paths).match(name, "lazy") == expected


def test_any_keys_survive():
    rng = random.Random(0)
    for _ in range(300):
        keys = ["".join(rng.choices("ab.'\"[]\\/é \n", k=rng.randrange(5))) for _ in range(3)]
        assert short_name("".join(f"[{key!r}]" for key in keys)) == "/".join(keys)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["embed/itme"], ValueError, "lazy lists 'embed/itme', .* no param. The nearest are 'embed/item'"),
        (["['embed']['\\x']"], ValueError, "matches no param"),
        (["user*"], ValueError, "matches no param"),
        (["a/b/c"], ValueError, r"matches \['a/b'\]\['c'\] and \['a'\]\['b/c'\]"),
        ("embed/item", TypeError, "must be a list of paths"),
        ([0], TypeError, "takes paths"),
    ],
)
def test_bad_names_are_refused(names, error, message):
    with pytest.raises(error, match=message):
        PathIndex(JAX).select(names, "lazy")


def test_find_takes_a_star_literally():
    with pytest.raises(ValueError, match="matches no param"):
        PathIndex(JAX).find("embed/i*", "rename")


def test_a_full_name_overrides_a_pattern():
    index = PathIndex(JAX)
    assert index.assign({"embed/item": "max", "embed/*": "sum"}, "rules") == {0: "max", 1: "sum"}
    with pytest.raises(ValueError, match="two settings"):
        index.assign({"*/item": "max", "embed/*": "sum"}, "rules")
