"""Who may work now: the pacing of every member, and the turns that are under way."""

from rltoolkit.nodes.messages import Turn
from rltoolkit.nodes.plan import Plan


class Turns:
    """The coordinator's books. It holds the lock.

    Attributes:
        pacing: For each member.
        budgets: The env steps granted to each actor that is taking a turn.
        lesson: The learners' turn, until all of them have reported on it.
    """

    def __init__(self, plan: Plan) -> None:
        self.pacing = [plan.pacing() for _ in range(plan.rules.members)]
        self.budgets: dict[str, int] = {}
        self.lesson: Turn | None = None
        self._plan = plan
        self._reported: set[int] = set()

    def can_act(self) -> bool:
        """Members share the envs, so one that is too far ahead of its learning holds up all."""
        promised = len(self.budgets) * self._plan.turn_windows
        return all(pacing.can_act(promised) for pacing in self.pacing)

    def neediest_member(self) -> int | None:
        """The one with the largest debt, if it is enough for a learner step."""
        debts = [pacing.debt for pacing in self.pacing]
        member = debts.index(max(debts))
        return member if self.pacing[member].can_learn() else None

    def lesson_for(self, learner: int) -> Turn | None:
        """Learners update in step, so one that has not yet taken the others' turn must, whatever else happens."""
        return None if learner in self._reported else self.lesson

    def share_of_debt(self, member: int) -> float:
        """How much of a member's debt one learner step pays."""
        return self._plan.learner_windows / self.pacing[member].debt

    def finish_lesson(self, learner: int) -> None:
        assert self.lesson
        self._reported.add(learner)
        if len(self._reported) == self._plan.num_learners:
            self.pacing[self.lesson.member].sampled += self._plan.learner_windows
            self.lesson, self._reported = None, set()

    def replay_size(self) -> int:
        """The mean over the members."""
        table = self._plan.table
        sizes = [int(each.debt) if table.is_queue else min(each.inserted, table.capacity) for each in self.pacing]
        return sum(sizes) // len(sizes)
