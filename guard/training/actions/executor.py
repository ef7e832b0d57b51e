"""Announce interventions and carry them out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fp8guard.incidents.incident import name_layers
from fp8guard.rules.catalog import FINDING_SIGNALS, SIGNALS, blames_device
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import Step
from fp8guard.training.decide.diagnosis import Finding
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.progress import Progress

_TENSORS_JOURNALLED = 64


class Executor:
    def __init__(
        self,
        actions: Mapping[str, Action],
        progress: Progress,
        topology: Topology,
        events: EventLog,
    ) -> None:
        self._actions, self._progress = actions, progress
        self._topology, self._events = topology, events

    def announce_step(
        self, step: Step, finding: Finding | None, first_bad_layer: str | None
    ) -> list[Intervention]:
        """Each of the step's journal lines also says what is known about the step."""
        plan, drawn = step.plan, list(step.batches)
        fields: dict[str, Any] = {"first_bad_layer": first_bad_layer, "batches": drawn or None}
        if finding is not None:
            fields |= {"cause": finding.cause, "evidence": finding.evidence}
            fields["cause_layers"] = list(finding.layers) or None
        if any({**fields, **each.fields}.get("cause") == "data" for each in plan):
            fields["batch"] = drawn[0] if drawn else self._progress.position.data_steps
        return [self._announce(each, fields) for each in plan]

    def by_hand(self, wish: Intervention) -> Intervention:
        """What a person has asked for. It spends no budget, and is refused rather than escalated.

        Raises NotApplicable.
        """
        if (planned := self._actions[wish.action].plan(wish, None)) is None:
            raise NotApplicable("no layer that matches is in the other precision")
        done = self._announce(planned, {})
        self.after_update([done])
        return done

    def _announce(self, planned: Intervention, known: Mapping[str, Any]) -> Intervention:
        """Returns the intervention as it must be carried out."""
        each = self._actions[planned.action].prepare(planned)
        verdict, fields = each.verdict, {**known, **each.fields}
        if each.repeat:
            message = f"[{verdict.rule}] {self.describe(each, fields.get('cause'))}, as not long ago"
            self._events.note(
                "repeat", message, quiet=True, repeats=verdict.rule, value=verdict.value, **fields
            )
            return each
        self._events.act(
            verdict.rule,
            each.action,
            verdict.layers,
            self.describe(each, fields.get("cause")),
            reason=verdict.reason,
            signals=list(verdict.signals),
            value=verdict.value,
            threshold=verdict.threshold,
            finding=None if FINDING_SIGNALS.isdisjoint(verdict.signals) else verdict.reason,
            subject=verdict.subject,
            cooldown=verdict.cooldown or None,
            tensors=self._tensor_names(each) or None,
            targets=list(each.layers) or None,
            applied=each.applied,
            escalated=verdict.escalated or each.instead_of is not None,
            instead_of=each.instead_of,
            rank=verdict.rank,
            host=self._topology.ranks[verdict.rank].host,
            device=self._device(each),
            source=each.source,
            **fields,
        )
        return each

    def _device(self, each: Intervention) -> str | None:
        rank = self._topology.ranks[each.verdict.rank]
        return (
            ", ".join(filter(None, (rank.device, rank.gpu_uuid)))
            if blames_device(each.verdict.signals)
            else None
        )

    def _tensor_names(self, each: Intervention) -> list[str]:
        named = (self._topology.tensors[index] for index in each.verdict.tensors[:_TENSORS_JOURNALLED])
        return ["/".join(filter(None, (layer, part, kind))) for layer, kind, part in named]

    def describe(self, each: Intervention, cause: str | None = None) -> str:
        verdict, ranks = each.verdict, self._topology.ranks
        text = verdict.reason
        if verdict.layers:
            text += f" in {name_layers(self._tensor_names(each) or verdict.layers, 3)}"
        if len(ranks) > 1 and each.source == "rule":
            place = filter(None, (ranks[verdict.rank].host, self._device(each)))
            text += f" on rank {verdict.rank} ({', '.join(place)})"
        for aside in (each.instead_of, cause and f"cause: {cause}"):
            text += f"; {aside}" if aside else ""
        if each.action == "alert" and (found := [n for n in verdict.signals if n in FINDING_SIGNALS]):
            text += f". {SIGNALS[found[0]].advice.removesuffix('.')}"
        deed = each.action
        if each.layers and set(each.layers) != set(verdict.layers):
            deed += f" for {name_layers(each.layers, 3)}"
        return f"{text} -> {'' if each.applied else 'would '}{each.summary or deed}"

    def before_update(self, plan: Sequence[Intervention]) -> None:
        for action, its_own in self._by_action(plan):
            action.before_update(its_own)

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for action, its_own in self._by_action(plan):
            action.after_update(its_own)

    def _by_action(self, plan: Sequence[Intervention]) -> Iterator[tuple[Action, list[Intervention]]]:
        """A rollback comes first, or it would undo the rest."""
        for name in sorted(dict.fromkeys(each.action for each in plan), key=lambda name: name != "rollback"):
            yield self._actions[name], [each for each in plan if each.action == name]
