"""`AllReduce`, `Servers(staleness=0)` and `Hybrid`: one update a round, on the job's loss.

Each trainer computes its gradient, and only then answers the roll call. Until then nothing has changed;
after it, all know the round's members and their scales.
"""

import jax

from splitstep._cluster.roll_call import Outcome
from splitstep._jax.transpiler.calls import OptimizerArgs, flatten_optimizer_args
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._spec.arrays import Gradients, NDArray, Scratch
from splitstep._spec.layout import Layout, place
from splitstep._spec.strategies import Hybrid
from splitstep._train.ballots import Ballot, Tally, count_ballots
from splitstep._train.engine import Engine, Setup, Task, no_loss
from splitstep._train.evaluator import Result
from splitstep._train.replicas import forms_of, sum_over_trainers
from splitstep._train.seat import Seat
from splitstep._train.shards import Shards
from splitstep._train.verifier import Verifier


class Synchronous(Engine):
    def __init__(self, seat: Seat, setup: Setup, layout: Layout) -> None:
        super().__init__(seat, setup, Shards(seat, layout))
        self._round = seat.act("step", tally=count_ballots)
        self._placement = seat.act("placement", urgent=True)
        self._placed = not isinstance(setup.strategy, Hybrid)
        self._sums = Scratch()
        self.verifier = Verifier(self)

    def step(self, task: Task) -> tuple[NDArray, PyTree]:
        compiled = self.trace(task)
        if compiled is not None and not self._placed:
            self._place(self.seat.meet(self._placement, list(compiled.program.lookups.dense)))
        result = self.compute(task, compiled)
        member = result if task.weight else None
        tally: Tally | None = self.seat.meet(self._round, member and self._ballot(task, member))
        if tally is None:
            return no_loss(result)
        self._commit(tally, member, task.keywords)
        return tally.loss, result and result.aux

    def attend(self, outcome: Outcome) -> None:
        if outcome.act == self._placement:
            self._place(outcome.tally)
        elif outcome.tally is not None:
            self._commit(outcome.tally, None, None)

    def hand_in(self) -> None:
        self.shards.settle()
        with self.seat.fatal():
            self.verifier.compare()  # A job shorter than `--verify` asked for is checked as far as it went.

    def begin(self, step_count: int, own_steps: int) -> None:
        super().begin(step_count, step_count)
        self.verifier.forget()

    def _place(self, votes: list[list[int] | None]) -> None:
        """Which params are dense is known only once the loss has been traced."""
        dense = next(vote for vote in votes if vote is not None)
        with self.seat.changing():
            self.shards.move(
                place(self.setup.model.spec, Hybrid(), self.seat.session.settings.servers, dense)
            )
            self._placed = True

    def _ballot(self, task: Task, result: Result) -> Ballot:
        forms = forms_of(result.gradients.get(self.shards.layout.local, {})) if self.seat.trainers > 1 else {}
        witness = task.call.signature.fill(jax.device_get(task.call.arrays)) if self.verifier.wanted else None
        return Ballot(
            task.weight, self.setup.sums, result.loss, result.state, task.keywords.tree, forms, witness
        )

    def _commit(self, tally: Tally, result: Result | None, keywords: OptimizerArgs | None) -> None:
        seat, shards, layout = self.seat, self.shards, self.shards.layout
        members = list(tally.scales)
        lowest = seat.index == members[0]
        with seat.changing():
            self.verifier.follow(tally)
            if keywords is None or not lowest:
                keywords = flatten_optimizer_args(tally.optimizer_args)
            if result is not None:
                pushes, scale = {}, tally.scales[seat.index]
                for shard in range(layout.servers):
                    recipe = self.recipes.recipe(keywords, layout, shard) if lowest else None
                    pushes[shard] = (
                        shards.version,
                        seat.index,
                        members,
                        scale,
                        result.gradients[shard],
                        recipe,
                    )
                shards.push(pushes)
            # While the servers work, since the optimizer's reductions may span them and the trainers.
            self._update_local(tally, result.gradients.get(layout.local, {}) if result else {}, keywords)
            shards.version += 1
            self.step_count = self.own_steps = self.step_count + 1
            self.carried.set(tally.state)
            if self.verifier.due:
                self.verifier.compare()

    def _update_local(self, tally: Tally, gradients: Gradients, keywords: OptimizerArgs) -> None:
        if (shard := self.shards.local) is None:
            return
        layout = self.shards.layout
        with self.seat.meter.timing("compute", f"{self.setup.model.name}_update"):
            if self.seat.trainers > 1:
                name, blocks = self.setup.model.name, shard.store.partitions
                gradients = sum_over_trainers(self.seat, name, tally, gradients, blocks, self._sums)
            shard.apply([(1.0, gradients)], self.recipes.recipe(keywords, layout, layout.local))
