"""The files of a checkpoint, whether in a folder or on the Hugging Face Hub."""

import re
from abc import ABC, abstractmethod
from pathlib import Path, PurePosixPath
from typing import Any

from mpkspec.errors import InputError, RunError
from mpkspec.files import read_json_object

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Repository(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, filename: str) -> Path | None: ...

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(filename)
        return read_json_object(path) if path else {}

    def shards(self) -> list[Path]:
        if single := self.find(_WEIGHTS):
            return [single]
        if not (index := self.find(_INDEX)):
            return self.unlisted_shards()
        weight_map = read_json_object(index).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise InputError(f"{index} has no `weight_map`")
        shards = []
        for name in sorted(set(map(str, weight_map.values()))):
            inside = not name.startswith("/") and ".." not in PurePosixPath(name).parts
            if not (path := inside and self.find(name)):
                raise InputError(f"{index} lists the shard {name}, which {self.name} does not hold")
            shards.append(path)
        return shards

    def unlisted_shards(self) -> list[Path]:
        raise InputError(
            f"{self.name} has no {_WEIGHTS} and no {_INDEX}; mpkspec reads only safetensors files"
        )


class Folder(Repository):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def find(self, filename: str) -> Path | None:
        return path if (path := self.path / filename).is_file() else None

    def unlisted_shards(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*.safetensors")) or super().unlisted_shards()


class Hub(Repository):
    """Downloads each file when it is first asked for, all from the commit of the first."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._commit: str | None = None

    def find(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # slow to import

        try:
            path = Path(hf_hub_download(self.name, filename, revision=self._commit))
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is gated: accept its licence at https://huggingface.co/{self.name} "
                "and run `hf auth login`, or try `--weights random`"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.name} is not a folder, and the Hub has no such model or keeps it private; "
                "check the name, run `hf auth login`, or try `--weights random`"
            ) from None
        except errors.LocalEntryNotFoundError as error:
            if self._commit and not filename.endswith(".safetensors"):
                return None  # offline, with an earlier download that had no such file
            raise self._failure(filename, error.__cause__ or error) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client, the disk and Xet each have their own types
            raise self._failure(filename, error) from None
        self._commit = self._commit or path.parent.name
        return path

    def _failure(self, filename: str, cause: BaseException) -> RunError:
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        return RunError(
            f"cannot download {filename} of {self.name} ({reason}); "
            "give a folder with `--weights DIR`, or try `--weights random`"
        )


def open_repository(reference: str | Path) -> Repository:
    path = Path(reference).expanduser()
    could_be_hub_id = isinstance(reference, str) and re.fullmatch(
        r"\w[\w.-]*(/[\w.-]+)?", reference
    )
    try:
        if str(reference) and path.is_dir():
            return Folder(path)
        if path.is_file():
            raise InputError(f"{path} is a file; name the folder that holds the checkpoint")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not could_be_hub_id:
        raise InputError(f"there is no folder `{reference}` to read weights from")
    return Hub(str(reference))
