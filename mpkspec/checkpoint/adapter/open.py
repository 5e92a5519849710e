"""An adapter in a folder or on the Hub. Its config is judged before any tensor is downloaded."""

from pathlib import Path

from mpkspec.checkpoint.adapter.changes import Changes, changes_of
from mpkspec.checkpoint.adapter.config import read_config
from mpkspec.checkpoint.repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, open_repository
from mpkspec.checkpoint.tensor_files import entries_of
from mpkspec.errors import InputError
from mpkspec.ir.graph import Graph
from mpkspec.json_files import read_json_object
from mpkspec.schema.document import WeightRules

_PICKLE = "adapter_model.bin"


class Adapter:
    def __init__(self, reference: str | Path) -> None:
        self._repository = open_repository(reference, advice="give `--adapter` a folder")
        self.name = self._repository.name
        if not (path := self._repository.find(ADAPTER_CONFIG)):
            raise InputError(f"{self.name} is not a PEFT adapter, as it has no {ADAPTER_CONFIG}")
        settings = read_json_object(path)
        try:
            self._config = read_config(settings)
        except InputError as error:
            raise self._refusal(error) from None

    def _refusal(self, cause: object) -> InputError:
        return InputError(f"cannot use the adapter {self.name}: {cause}")

    def changes(self, graph: Graph, rules: WeightRules) -> Changes:
        """Downloads its tensors, and matches them against the spec."""
        if not (path := self._repository.find(ADAPTER_WEIGHTS)):
            is_pickled = _PICKLE in self._repository.filenames()
            instead = f", and {_PICKLE} is a PyTorch pickle, which mpkspec does not read"
            raise self._refusal(f"it has no {ADAPTER_WEIGHTS}{instead * is_pickled}")
        entries = entries_of(path)
        try:
            return changes_of(entries, self._config, graph, rules)
        except InputError as error:
            raise self._refusal(error) from None
