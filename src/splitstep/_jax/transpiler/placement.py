"""What each strategy does with a layout."""

from splitstep._jax.transpiler.model import Model
from splitstep._spec.layout import Layout
from splitstep._spec.strategies import Strategy


def require_independent_servers(model: Model, layout: Layout, strategy: Strategy) -> None:
    if reason := model.split.out_of_step(layout.held):
        raise ValueError(
            f"{strategy} lets each server update at its own pace, but {reason}. "
            "Use staleness=0, or one server."
        )
