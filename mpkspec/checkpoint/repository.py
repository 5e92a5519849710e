"""The files of a checkpoint, whether in a folder or on the Hugging Face Hub."""

import logging
import re
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import Any

from mpkspec.checkpoint.hub_errors import reason, response_of, server_message, wait_s
from mpkspec.checkpoint.other_formats import other_format
from mpkspec.errors import InputError, RunError
from mpkspec.files import expand_home, holds
from mpkspec.json_files import read_json_object

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
CONFIG = "config.json"
_WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OTHER_WEIGHTS = "try `--weights DIR` or `--weights random`"
_LFS_POINTER = b"version https://git-lfs"
_PATIENCE_S = 50  # for an answer, beyond the timeout of the library's first request

Header = tuple[str, tuple[int, ...], str]  # a tensor's name, shape and type

log = logging.getLogger("mpkspec")


class _UnreachableError(RunError):
    """A file is not in the cache, and the Hub cannot be asked whether there is one."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def _stays_inside(name: str) -> bool:
    """For a name that becomes part of a path or a URL, and that the Hub's library may print."""
    path = PureWindowsPath(name)  # which knows both kinds of slash
    return name.isprintable() and not path.anchor and ".." not in path.parts


def shard_names(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no `weight_map`")
    for name in (names := sorted(set(map(str, weight_map.values())))):
        if not _stays_inside(name):
            raise InputError(f"{index} lists the shard {name!r}, which is no name inside a folder")
    return names


class Repository(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, filename: str) -> Path | None: ...

    def find_optional(self, filename: str) -> Path | None:
        """For a file that a checkpoint can do without."""
        return self.find(filename)

    def find_if_reachable(self, filename: str) -> Path | None:
        """For a file that is so rare that it is taken to be absent if the Hub cannot be asked."""
        return self.find(filename)

    @abstractmethod
    def filenames(self) -> list[str]:
        """Only for error messages, so the list may be incomplete."""

    def lacks(self, what: str, otherwise: str = "") -> InputError:
        """Names the format of any weights that are there in its place."""
        if found := other_format(self.filenames()):
            return InputError(f"{self.name} cannot be loaded: {found}; it has no {what}")
        return InputError(f"{self.name} has no {what}{otherwise}")

    def refuse_other_format(self) -> None:
        names = self.filenames()
        if other_format(names) and not any(name.endswith(".safetensors") for name in names):
            raise self.lacks(_WEIGHTS)

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find_optional(filename)
        return read_json_object(path) if path else {}

    def remote_tensors(self) -> list[Header]:
        """The headers of tensors that have yet to be downloaded, if they are cheap to fetch."""
        return []

    def shards(self) -> list[Path]:
        """Offline, a cached index is enough, though nothing says that there is no single file."""
        try:
            if single := self.find(_WEIGHTS):
                return [single]
        except _UnreachableError:
            index = None
            with suppress(_UnreachableError):
                index = self.find(INDEX)
            if index is None:
                raise
        else:
            index = self.find(INDEX)
        return self._listed_shards(index) if index else self.unlisted_shards()

    def _listed_shards(self, index: Path) -> list[Path]:
        shards = []
        for name in shard_names(index):
            if not (path := self.find(name)):
                raise InputError(f"{index} lists the shard {name}, which {self.name} does not hold")
            shards.append(path)
        return shards

    def unlisted_shards(self) -> list[Path]:
        raise self.lacks(f"{_WEIGHTS} and no {INDEX}", "; mpkspec reads only safetensors files")


class Folder(Repository):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def find(self, filename: str) -> Path | None:
        path = self.path / filename
        if holds(path.is_symlink) and not holds(path.exists):  # as in a copy of the Hub's cache
            raise InputError(f"{path} is a link to a file that has gone")
        return path if holds(path.is_file) else None

    def filenames(self) -> list[str]:
        paths = (*self.path.glob("[!.]*"), *self.path.glob("*/*.gguf"))  # a folder for each size
        return [path.relative_to(self.path).as_posix() for path in paths]

    def unlisted_shards(self) -> list[Path]:
        shards = self.path.glob("[!.]*.safetensors")
        return sorted(p for p in shards if p.name != ADAPTER_WEIGHTS) or super().unlisted_shards()


class Hub(Repository):
    """Downloads each file when it is first asked for, all from the commit of the first."""

    def __init__(
        self, name: str, revision: str | None = None, advice: str = _OTHER_WEIGHTS
    ) -> None:
        """`advice` is what to try when a download fails."""
        super().__init__(name)
        if revision and not _stays_inside(revision):  # the cache has a file of that name
            raise InputError(f"{revision!r} cannot be the name of a branch, tag or commit")
        self._revision, self._advice = revision, advice
        self._commit: str | None = None
        self._answered = False  # whether any answer came from the Hub, and not the cache
        self._patience_s, self._reachable = _PATIENCE_S, True

    @property
    def _pinned(self) -> str | None:
        return self._commit or self._revision

    def find(self, filename: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache  # slow to import

        cached = None
        with suppress(OSError, ValueError):  # the download says what is wrong
            cached = try_to_load_from_cache(self.name, filename, revision=self._pinned)
        # Anything but a path or None marks a file that the commit is known to lack.
        if self._commit and cached is not None and not isinstance(cached, str):
            return None
        if not isinstance(cached, str):
            self._require_answer(filename)
        path = self._download(filename)
        self._answered |= cached is None
        if path and not self._commit:
            self._commit = path.parent.name
        return path

    def find_optional(self, filename: str) -> Path | None:
        """Offline, an earlier download is taken to be whole, though nothing can show that it is."""
        try:
            return self.find(filename)
        except _UnreachableError as error:
            if self._answered or not self._commit:
                raise
            log.warning(
                "%s of %s is not in the cache, and the Hub cannot be asked whether there is one "
                "(%s): going on without it, so stop tokens or text may be wrong",
                *(filename, self.name, error.reason),
            )
        return None

    def find_if_reachable(self, filename: str) -> Path | None:
        try:
            return self.find(filename) if self._reachable or self._is_cached(filename) else None
        except _UnreachableError:
            self._reachable = False  # each try may take the library half a minute
            return None

    def filenames(self) -> list[str]:
        from huggingface_hub import constants, model_info

        with suppress(Exception):
            timeout_s = constants.HF_HUB_ETAG_TIMEOUT
            info = model_info(self.name, revision=self._pinned, timeout=timeout_s)
            return [file.rfilename for file in info.siblings or ()]
        return []

    def _is_cached(self, filename: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.name, filename, revision=self._pinned), str)

    def remote_tensors(self) -> list[Header]:
        from huggingface_hub import parse_safetensors_file_metadata

        read = partial(parse_safetensors_file_metadata, self.name, revision=self._pinned)
        # This is only a preview. The download reports any failure that matters.
        with suppress(Exception):
            index = None if self._is_cached(_WEIGHTS) else self.find(INDEX)
            shards = shard_names(index) if index else [_WEIGHTS]
            if not all(map(self._is_cached, shards)):
                tensors = (item for shard in shards for item in read(shard).tensors.items())
                return [(name, tuple(info.shape), info.dtype) for name, info in tensors]
        return []

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self._pinned))
        except errors.GatedRepoError as error:
            said = f" ({message})" if (message := server_message(error)) else ""
            raise InputError(
                f"{self.name} is gated{said}: accept its licence at "
                f"https://huggingface.co/{self.name} and run `hf auth login`, or {self._advice}"
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.name} has no branch, tag or commit `{self._pinned}`") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.name} is not a folder, and the Hub has no such model or keeps it private; "
                f"check the name, run `hf auth login`, or {self._advice}"
            ) from None
        except errors.LocalEntryNotFoundError as error:
            status = getattr(response_of(error), "status_code", None)
            if self._commit and status == HTTPStatus.NOT_FOUND:
                return None  # a mirror's 404 lacks the header by which the library knows one
            raise _UnreachableError(self._failure(filename, error), reason(error)) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client, the disk and Xet each have their own types
            raise RunError(self._failure(filename, error)) from None

    def _require_answer(self, filename: str) -> None:
        """A download would give a silent server six minutes, and wait out any rate limit.

        So this asks once beforehand. It leaves other failures for the download to retry or report.
        """
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        timeout_s, began_s = constants.HF_HUB_ETAG_TIMEOUT + self._patience_s, time.monotonic()
        try:
            url = hf_hub_url(self.name, filename, revision=self._pinned)
            get_hf_file_metadata(url, timeout=timeout_s)
        except Exception as error:  # each release of the library has its own type for a timeout
            is_silent = response_of(error) is None and time.monotonic() - began_s >= timeout_s
            if is_silent or wait_s(error) > timeout_s:
                self._patience_s = min(self._patience_s, 0)  # for the files after an optional one
                cause = TimeoutError(f"no answer in {timeout_s:g} s") if is_silent else error
                raise _UnreachableError(self._failure(filename, cause), reason(cause)) from None

    def _failure(self, filename: str, cause: BaseException) -> str:
        at = f" at `{self._revision}`" if self._revision else ""
        return f"cannot download {filename} of {self.name}{at} ({reason(cause)}); {self._advice}"


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is only a Git LFS pointer; run `git lfs pull` in {path.parent}"
            )


def refuse_weights_file(path: Path) -> None:
    """For a file that is given in place of a checkpoint's folder or config."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return
    if found := other_format([path.name]):
        raise InputError(found)
    if path.suffix.lower() == ".safetensors":
        raise InputError(f"{path} is a file; name the folder that holds the checkpoint")


def open_repository(
    reference: str | Path, revision: str | None = None, advice: str = _OTHER_WEIGHTS
) -> Repository:
    """`revision` and `advice` are those of a Hub id."""
    path = expand_home(reference)
    could_be_hub_id = isinstance(reference, str) and HUB_ID.fullmatch(reference)
    try:
        if str(reference) and path.is_dir():
            return Folder(path)
        if path.is_file():
            refuse_weights_file(path)
            raise InputError(f"{path} is a file; name the folder that holds the checkpoint")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not could_be_hub_id:
        raise InputError(f"there is no folder `{reference}` to read weights from")
    return Hub(str(reference), revision, advice)
