"""State dicts come back from JSON and arrays as they were."""

import json
import math

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

from splitstep.torch._trainer.encoding import decode, encode


def round_trip(value):
    arrays = {}
    text = json.dumps(encode(value, "value", arrays), allow_nan=False)
    return decode(json.loads(text), lambda name: arrays[name].copy())


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.MultiStepLR(o, [2, 4, 4]),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9),
        lambda o: lr_scheduler.ReduceLROnPlateau(o),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1),
        lambda o: lr_scheduler.CyclicLR(o, 0.1, 0.2),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]),
    ],
)
def test_schedulers_and_param_groups(make):
    optimizer = optim.Adam([torch.zeros(1)])
    for state in (make(optimizer).state_dict(), optimizer.state_dict()):
        assert repr(round_trip(state)) == repr(state)


def test_tensors_keep_their_dtype_and_place():
    value = {"a.b": torch.ones(2, dtype=torch.bfloat16), "a": {"b": torch.tensor(3)}, 1: {-math.inf}}
    assert repr(round_trip(value)) == repr(value)


def test_other_objects_are_refused_by_name():
    with pytest.raises(TypeError, match=r"value\.groups\.0 is a builtin_function_or_method"):
        round_trip({"groups": [print]})
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        round_trip(loop)
