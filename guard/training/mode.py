"""Whether the rules act or only record. An operator can change it during a run."""

from dataclasses import dataclass


@dataclass
class Mode:
    enforcing: bool

    @property
    def name(self) -> str:
        return "enforce" if self.enforcing else "observe"
