"""What a run tells of itself as it goes: its logs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.config.sections import Config
from jaxrl.reporting import log_file
from jaxrl.weights import folders


@dataclasses.dataclass
class Journal:
    path: Path
    stage: str = ""
    first_step: int = 0
    """The stages of a job share its logs, so the steps of earlier ones count there."""

    @contextlib.contextmanager
    def opened(self, config: Config, step: int) -> Iterator[list[dict[str, Any]]]:
        """Forgets what came after `step`, and yields the metrics up to it. `config` is the whole job's."""
        last_step = step if step or self.first_step else -1
        with folders.writing(self.path, key="run.dir"):
            for name in ("extras", "trajectories", "answers"):
                log_file.rewind(self.path / f"{name}.jsonl", self.first_step + last_step)
            history = self.rewind_metrics(last_step)
        yield history

    def rewind_metrics(self, last_step: int) -> list[dict[str, Any]]:
        lines = log_file.rewind(self.path / "metrics.jsonl", self.first_step + last_step)
        return [line | {"step": line["step"] - self.first_step} for line in lines if line["step"] >= self.first_step]

    def log(self, name: str, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        stage = {"stage": self.stage} if self.stage else {}
        with folders.writing(self.path):
            for record in filter(None, records):
                log_file.append_step(self.path / f"{name}.jsonl", self.first_step + step, {**stage, **record})
