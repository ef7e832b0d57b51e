"""The one path from the rules' verdicts to the actions that are taken.

Every proposed action passes these stages, in this order:

1. One that is in effect already is dropped.
2. A known cause overrules the other rules' guesses.
3. One whose budget is spent is replaced by that budget's next action.
4. One that cannot apply is replaced by its rule's next stage.
5. A rollback that needs a trial is held back, with its rule's cut of the rate.

A replacement enters again at the budget, and so does whatever a trial releases. Budgets are charged last, and
only for what is taken. A live run, a replayed log and a rule test differ only in their `Job`.
"""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from fp8guard.rules.budgets import Budgets
from fp8guard.rules.catalog import ACTION_SPECS, DROPPING, PASSIVE
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.rules.verdict import Verdict


class Job:
    """What the resolver asks about one step of a run. As it stands, all is possible and nothing taken."""

    nonfinite = False
    empty_batch = False
    """The step is non-finite only because its batch has nothing to learn from."""
    on_trial = False
    """A trial is open after this step."""

    def applies(self, verdict: Verdict) -> bool:
        return False

    def is_done(self, proposal: Intervention) -> bool:
        return False

    def plan(self, proposal: Intervention) -> Intervention | None:
        """Fill in what will be done, and change nothing. None if nothing is. Raises NotApplicable."""
        return proposal

    def hold_trial(self, held: Sequence[Intervention], plan: Sequence[Intervention]) -> list[Intervention]:
        """Called on every step, with what waits for a trial and what does not. Returns what it releases."""
        return []

    def warn(self, message: str) -> None:
        pass


class Resolver:
    """For one step."""

    def __init__(self, step: int, budgets: Budgets, diagnoses: Collection[str], job: Job) -> None:
        """`diagnoses` are the rules that read `cause`."""
        self._step, self._budgets, self._diagnoses, self._job = step, budgets, diagnoses, job

    def resolve(self, verdicts: Iterable[Verdict]) -> list[Intervention]:
        job = self._job
        proposals = [
            Intervention(v, action, applied=job.applies(v)) for v in verdicts for action in v.actions
        ]
        proposals = self._overrule([each for each in proposals if not job.is_done(each)])
        plan = _around_a_rollback(self._try_first(self._settle(proposals)))
        # Whatever the budgets have made of a rule that was to drop it, a non-finite update must not land.
        asked = [each for each in proposals if each.action in DROPPING and not each.verdict.observes]
        if job.nonfinite and asked and not any(each.would_drop for each in plan):
            plan.append(replace(asked[0], action="skip", budget=""))
        for each in plan:
            if not each.verdict.observes and not _waits(each, plan):
                self._budgets.charge(self._step, self._budget_of(each))
        return plan

    def _overrule(self, proposals: Sequence[Intervention]) -> list[Intervention]:
        """A rule that is left with no action skips."""
        certain = [each for each in proposals if not each.verdict.observes and not _waits(each, proposals)]
        diagnosed = any(
            each.verdict.rule in self._diagnoses and each.action not in PASSIVE for each in certain
        )

        def is_overruled(each: Intervention) -> bool:
            if not ACTION_SPECS[each.action].guess or each.verdict.observes:
                return False
            if self._job.empty_batch and "nonfinite" in each.verdict.signals:
                return True
            return diagnosed and each.verdict.rule not in self._diagnoses and not each.needs_trial

        left = {_origin(each) for each in proposals if not is_overruled(each)}
        return [
            replace(each, action="skip") if is_overruled(each) else each
            for each in proposals
            if not (is_overruled(each) and _origin(each) in left)
        ]

    def _settle(self, proposals: Iterable[Intervention]) -> list[Intervention]:
        """Replace each proposal until one is within its budget and can apply."""
        queue, plan, tried = deque(proposals), [], set[object]()
        while queue:
            each = queue.popleft()
            if (attempt := (_origin(each), each.action, each.budget)) in tried:
                continue
            tried.add(attempt)
            if (replacement := self._over_budget(each)) is not None:
                queue.appendleft(replacement)
                continue
            try:
                planned = self._job.plan(each)
            except NotApplicable as why:
                after = [a for a in each.verdict.next_actions if (_origin(each), a, None) not in tried]
                queue += self._escalated(each, after, why)
            else:
                plan += [planned] if planned else []
        return plan

    def _budget_of(self, each: Intervention) -> str:
        if each.action == "skip" and self._job.empty_batch:
            return ""  # no stronger remedy would help, so there is nothing to escalate to
        return each.action if each.budget is None else each.budget

    def _over_budget(self, each: Intervention) -> Intervention | None:
        """A rollback on trial meets its budget once it has won, so that no run is stopped without proof."""
        if each.verdict.observes or each.needs_trial:
            return None
        if (spent := self._budgets.spent(self._step, self._budget_of(each))) is None:
            return None
        note = f"{spent.action} budget spent ({spent.limit} within {spent.within} steps)"
        verdict = replace(
            each.verdict, escalated=True, reason="; ".join(filter(None, (each.verdict.reason, note)))
        )
        return replace(each, verdict=verdict, action=spent.then, target=None, budget=None)

    def _escalated(self, each: Intervention, after: Sequence[str], why: NotApplicable) -> list[Intervention]:
        each = replace(each, target=None, budget=None, instead_of=f"cannot {each.action}: {why}")
        after = [action for action in after if why.may_stop or action != "stop"]
        replacements = [replace(each, action=action) for action in after]
        if why.fallback == "alert" and self._job.nonfinite and ACTION_SPECS[each.action].drops_update:
            # The update must not land. The skip spends the budget of what it stands for, so that it ends.
            return [*replacements, replace(each, action="skip", budget=each.action)]
        if not after and why.fallback == "alert" and why.may_stop:
            self._job.warn(f"rule {each.verdict.rule} alerts in place of {each.action}: {why}")
        return replacements or [replace(each, action=why.fallback)]

    def _try_first(self, plan: Sequence[Intervention]) -> list[Intervention]:
        job = self._job
        held = [each for each in plan if each.applied and _waits(each, plan)]
        plan = [each for each in plan if not (each.applied and _waits(each, plan))]
        plan += self._settle(job.hold_trial(held, plan))
        # The rollback would have dropped the update. While it waits, a bad one must not land.
        owed = [each for each in held if job.nonfinite or (job.on_trial and "skip" in each.verdict.actions)]
        if owed and not any(each.would_drop for each in plan):
            # It must not escalate, since its rule's next stage may be another rollback that needs a trial.
            verdict, budget = replace(owed[0].verdict, next_actions=()), "" if job.on_trial else "rollback"
            plan += self._settle([Intervention(verdict, "skip", applied=True, budget=budget)])
        return plan


def by_verdict(plan: Iterable[Intervention]) -> list[Verdict]:
    """Each verdict with the actions that it has led to."""
    found: dict[object, Verdict] = {}
    for each in plan:
        known = found.get(_origin(each), replace(each.verdict, actions=()))
        verdict = each.verdict if each.verdict.escalated else known
        found[_origin(each)] = replace(verdict, actions=(*known.actions, each.action))
    return list(found.values())


def _origin(each: Intervention) -> object:
    """Tells the verdicts of one step apart. A tensor rule gives one for each stage of its escalation."""
    return each.verdict.rule, each.verdict.actions


def _waits(each: Intervention, plan: Iterable[Intervention]) -> bool:
    if each.action == "lr":
        return any(other.needs_trial and _origin(other) == _origin(each) for other in plan)
    return each.needs_trial


def _around_a_rollback(plan: Sequence[Intervention]) -> list[Intervention]:
    """A step rolls back once, as far as any rule asks."""
    rollbacks = [each for each in plan if each.action == "rollback" and each.would_drop]
    if not rollbacks:
        return list(plan)
    furthest = max(
        rollbacks, key=lambda e: (e.verdict.rollback.min_steps_back, e.verdict.rollback.drop_batches)
    )
    asking = {each.verdict.rule for each in rollbacks}
    return [
        each
        for each in plan
        if not (each.applied and each.action == "rollback" and each is not furthest)
        # Tensor signals that other rules saw describe the state that is about to be thrown away.
        and (each.verdict.rule in asking or not each.verdict.tensors or not each.layers)
    ]
