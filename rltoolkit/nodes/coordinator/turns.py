"""Decides who may work now. This is where a run counts its steps, and keeps acting and learning in pace."""

from collections.abc import Mapping

from rltoolkit import population
from rltoolkit.launch.graph import Waiting
from rltoolkit.nodes import table_rules
from rltoolkit.nodes.messages import ActorReport, PlayerStatus, Turn
from rltoolkit.nodes.plan import Plan, TableId
from rltoolkit.run_folder.counters import Counters


class Turns:
    """Each member's *debt* is the number of windows that the learner has yet to sample from its first table.

    The learner may work when a debt covers one of its turns, and an actor when every debt is below the slack. The
    caller holds the coordinator's lock.
    """

    def __init__(self, plan: Plan, counters: Counters) -> None:
        self._plan, self._counters, self._rules = plan, counters, table_rules.of(plan)
        self._members = counters.players[: plan.population.members]
        self._pacing = [self._rules.pacing() for _ in self._members]
        # The windows that each further table still lacks before its member can learn.
        further = [(member, name) for member, name in plan.table_ids if name != plan.first_table]
        self._lacking = {(member, name): max(1, plan.tables[name].min_size) for member, name in further}
        self._granted: dict[str, int] = {}  # the env steps of each actor's turn that is under way
        self._learner_turn: Turn | None = None  # the one under way, which all learners take together
        self._learners_done: set[int] = set()
        self._is_miscounted = False  # a dead actor may have written windows that it never reported

    def resume(self, sizes: Mapping[TableId, int]) -> None:
        """Starts from tables that hold this many windows."""
        for member, pacing in enumerate(self._pacing):
            pacing.resume(sizes[member, self._plan.first_table], self._members[member].debt)
        self._fill_further_tables(sizes)

    def store_debts(self) -> None:
        """Puts them into the counters, for a checkpoint."""
        for member, pacing in zip(self._members, self._pacing, strict=True):
            member.debt = pacing.debt

    @property
    def steps_left(self) -> int:
        return self._plan.settings.max_num_actor_steps - self._counters.actor_steps

    def are_over(self) -> bool:
        """Whether the actors have taken all the run's steps, and the learner has paid its debt."""
        is_idle = not (self._granted or self._learner_turn)
        return self.steps_left <= 0 and is_idle and self._next_to_learn() is None

    def replay_size(self) -> int:
        """Windows in the first table, as a mean over the members."""
        return sum(map(self._rules.size, self._pacing)) // len(self._pacing)

    # Actors.

    def for_actor(self, name: str) -> Turn | Waiting:
        if self._is_miscounted:
            return Waiting("the queue to be emptied", pause=0.005)
        free_steps = self.steps_left - sum(self._granted.values())
        if free_steps < self._rules.shortest_turn(others_are_acting=bool(self._granted)):
            return Waiting("the other actors to take the last steps")
        # Members share the envs, so one that is too far ahead of its learning holds up all of them.
        on_their_way = len(self._granted) * self._rules.turn_windows
        if not all(pacing.can_act(on_their_way) for pacing in self._pacing):
            return Waiting("the learner to sample from replay", pause=0.025)
        self._granted[name] = min(self._rules.turn_steps, free_steps)
        return self._turn(self._counters.actor_steps, max_steps=self._granted[name])

    def end_actor_turn(self, name: str) -> None:
        self._granted.pop(name, None)

    def add_acting(self, report: ActorReport) -> None:
        self._counters.actor_steps += report.steps
        first_table = self._plan.first_table
        for index, (member, pacing) in enumerate(zip(self._members, self._pacing, strict=True)):
            member.steps_behind += report.steps
            pacing.inserted += report.inserted[index, first_table]
        if self._lacking:
            self._fill_further_tables(report.inserted)

    def lose_actor(self, name: str) -> None:
        """The steps of its turn are for the others to take."""
        if self._granted.pop(name, None) and self._rules.needs_exact_count:
            self._is_miscounted = True

    def can_recount(self) -> bool:
        """Whether the table must be emptied after the loss of an actor, and no node is using it."""
        return self._is_miscounted and not (self._granted or self._learner_turn)

    def recount_from_empty(self) -> None:
        for pacing in self._pacing:
            pacing.resume(size=0, debt=0)
        self._is_miscounted = False

    # Learners.

    @property
    def learner_is_working(self) -> bool:
        return self._learner_turn is not None

    def for_learner(self, learner: int, may_start: bool) -> Turn | None:
        """Learners update together, so one that has yet to take the others' turn gets it whatever `may_start` is."""
        can_start = may_start and not (self._learner_turn or self._is_miscounted)
        if can_start and (member := self._next_to_learn()) is not None:
            steps_learned = self._counters.actor_steps - round(self._members[member].steps_behind)
            self._learner_turn = self._turn(steps_learned, member=member)
        return None if learner in self._learners_done else self._learner_turn

    def why_learner_waits(self) -> Waiting:
        return Waiting("the other learners" if self._learner_turn else "the actors to insert into replay", pause=0)

    def end_learner_turn(self, learner: int) -> None:
        assert self._learner_turn
        self._learners_done.add(learner)
        if len(self._learners_done) == self._plan.num_learners:
            member, pacing = self._members[self._learner_turn.member], self._pacing[self._learner_turn.member]
            # A turn that pays a share of the debt catches up on the same share of the env steps.
            member.steps_behind *= 1 - self._rules.learner_windows / pacing.debt
            pacing.sampled += self._rules.learner_windows
            self._learner_turn, self._learners_done = None, set()

    # The evaluator.

    def for_evaluator(self) -> Turn:
        return self._turn(self._counters.actor_steps, member=self._counters.best_member)

    def for_periodic_evaluation(self) -> Turn | Waiting:
        counters, every = self._counters, self._plan.settings.eval_every
        if self.steps_left <= 0:
            return Waiting("the last checkpoint", pause=0.005)
        if every and counters.actor_steps // every > counters.evaluated_at // every:
            return self.for_evaluator()
        return Waiting("the next evaluation", pause=0.1)

    def _turn(self, steps: int, max_steps: int = 0, member: int = 0) -> Turn:
        players = [
            PlayerStatus(each.version, each.learner_steps, each.max_priority, population.reward_weights(each.values))
            for each in self._counters.players
        ]
        progress = min(1.0, steps / self._plan.settings.max_num_actor_steps)
        return Turn(steps, steps // len(self._members), progress, players, max_steps, member)

    def _next_to_learn(self) -> int | None:
        """The member with the largest debt, if that covers a turn."""
        debts = [pacing.debt for pacing in self._pacing]
        member = debts.index(max(debts))
        return member if self._pacing[member].can_learn() else None

    def _fill_further_tables(self, inserted: Mapping[TableId, int]) -> None:
        """A member runs up no debt while one of them is too small to sample, so the actors can go on filling it."""
        lacking = {table: count - inserted[table] for table, count in self._lacking.items()}
        self._lacking = {table: count for table, count in lacking.items() if count > 0}
        for member, _ in self._lacking:
            self._pacing[member].resume(size=self._pacing[member].inserted, debt=0)
