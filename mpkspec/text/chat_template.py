"""Renders a chat template in another process, since Jinja's sandbox bounds no time or memory."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, get_args

from mpkspec.arguments import shown
from mpkspec.errors import InputError, RunError
from mpkspec.text.messages import Message, Role

_DEADLINE_S = 5.0
_WORKERS = 4
_PATIENCE_S = 0.25  # for a busy worker, before another is started
_ROLES = get_args(Role)
_FAILED = "the checkpoint's chat template failed"

log = logging.getLogger("mpkspec")


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes
        process.wait()


class _Worker:
    """A running chat_worker.py, which ends when nothing refers to it."""

    def __init__(self, template: str) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("chat_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError as error:
            raise RunError(f"cannot start a process for the chat template: {error}") from None
        self.end = weakref.finalize(self, _end, self._process)
        self._unsent = json.dumps(template) + "\n"

    def ask(self, job: str) -> dict[str, str]:
        jobs, answers, began = self._process.stdin, self._process.stdout, time.monotonic()
        assert jobs and answers
        with suppress(BrokenPipeError):
            jobs.write(f"{self._unsent}{job}\n".encode())
            jobs.flush()
        self._unsent = ""
        if (line := answers.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if time.monotonic() - began >= _DEADLINE_S:
            raise InputError(f"{_FAILED}: it ran for more than {_DEADLINE_S:g} s")
        raise RunError(f"{_FAILED}: its process ended with status {self._process.wait()}")


class ChatTemplate:
    """Any thread may use it. One process serves all its calls, unless one keeps others waiting."""

    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        self.text, self._special_tokens = text, special_tokens
        self._knows_developer = self._names("developer")
        self._start_pool()

    def _names(self, role: str) -> bool:
        return bool(role) and (f"'{role}'" in self.text or f'"{role}"' in self.text)

    def _warn_of_unknown_roles(self, messages: list[Message]) -> None:
        """Templates drop a message with an unknown role, or pass the role on to the model."""
        for index, message in enumerate(messages):
            if (role := message["role"]) not in _ROLES and not self._names(role):
                unknown = f"messages[{index}].role is {shown(role)}, which the chat template"
                log.warning("%s does not name; the usual roles are %s", unknown, ", ".join(_ROLES))

    def _start_pool(self) -> None:
        self._idle: SimpleQueue[_Worker | None] = SimpleQueue()  # None is one yet to be started
        self._idle.put(None)
        self._spare, self._parent = threading.Semaphore(_WORKERS - 1), os.getpid()

    def _take_worker(self) -> _Worker | None:
        if self._parent != os.getpid():  # after a fork
            self._start_pool()
        try:
            return self._idle.get(timeout=_PATIENCE_S)
        except Empty:
            return None if self._spare.acquire(blocking=False) else self._idle.get()

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> str:
        self._warn_of_unknown_roles(messages)
        if not self._knows_developer:
            messages = [
                m | {"role": "system"} if m.get("role") == "developer" else m for m in messages
            ]
        names = {**self._special_tokens, **(variables or {}), "messages": messages, "tools": tools}
        job = json.dumps({"names": names, "deadline_s": _DEADLINE_S})
        worker = self._take_worker()
        try:
            worker = worker or _Worker(self.text)
            answer = worker.ask(job)
        except BaseException:  # after Ctrl-C too, or the next call would get this answer
            if worker:
                worker.end()
            worker = None
            raise
        finally:
            self._idle.put(worker)
        if "error" in answer:
            raise InputError(f"{_FAILED}: {answer['error']}")
        return answer["text"]
