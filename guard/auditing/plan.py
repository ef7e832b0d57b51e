"""What `fp8guard.audit` returns."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fp8guard.auditing import configs, presentation
from fp8guard.auditing.findings import Findings
from fp8guard.errors import GuardError
from fp8guard.record.jsonfiles import Json, jsonable, publish


class Plan(Findings):
    """An audit's findings. Printing it gives a short table."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Plan":
        return cls(**vars(TypeAdapter(Findings).validate_python(data)))

    @property
    def summary(self) -> str:
        return presentation.summary(self)

    def __repr__(self) -> str:
        return presentation.table(self)

    def to_dict(self) -> Json:
        return {"summary": self.summary, **jsonable(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def plot(self) -> str:
        """An offline HTML page of the remaining gap against the budget."""
        return presentation.plot_page(self)

    def rule_file(self, extends: str = "default") -> str:
        """Rules that move the kept layers to BF16 for good, on top of a pack or a file."""
        return configs.rule_file(self.keep, extends)

    def megatron_file(self) -> str:
        """For Megatron's `--te-precision-config-file`."""
        return configs.megatron_file(self.keep)

    def save(self, folder: str | os.PathLike[str], extends: str = "default") -> list[Path]:
        """Write all four into a folder. Returns their paths."""
        folder = Path(folder).expanduser()
        files = {
            folder / "audit.json": self.to_json(),
            folder / "audit.html": self.plot(),
            folder / "audit-rules.yaml": self.rule_file(extends),
            folder / "audit-megatron.yaml": self.megatron_file(),
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path, text in files.items():
                publish(path, [text.encode()])
        except OSError as error:
            raise GuardError(
                f"cannot write the plan to {folder}: {error.strerror}. Name another folder."
            ) from error
        return list(files)
