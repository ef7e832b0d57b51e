"""Whether the rules act or only record. An operator can change it during a run."""

from dataclasses import dataclass

from fp8guard.rules.verdict import Verdict


@dataclass
class Mode:
    enforcing: bool

    @property
    def name(self) -> str:
        return "enforce" if self.enforcing else "observe"

    def applies(self, verdict: Verdict) -> bool:
        return self.enforcing and not verdict.observes
