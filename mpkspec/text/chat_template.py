"""Renders a chat template in another process, since Jinja's sandbox bounds no time or memory."""

import json
import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError, RunError

_DEADLINE_S = 5.0
_ADDED_CHARACTERS = 1_000_000  # that a template may write beyond twice its messages
_FAILED = "the checkpoint's chat template failed"


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes
        process.wait()


class _Worker:
    """A running chat_worker.py, which ends when nothing refers to it."""

    def __init__(self) -> None:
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
        self.parent, self.end = os.getpid(), weakref.finalize(self, _end, self._process)

    def ask(self, job: dict[str, Any]) -> dict[str, str]:
        jobs, answers, began = self._process.stdin, self._process.stdout, time.monotonic()
        assert jobs and answers
        with suppress(BrokenPipeError):
            jobs.write(json.dumps(job | {"deadline_s": _DEADLINE_S}).encode() + b"\n")
            jobs.flush()
        if (line := answers.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if time.monotonic() - began >= _DEADLINE_S:
            raise InputError(f"{_FAILED}: it ran for more than {_DEADLINE_S:g} s")
        raise RunError(f"{_FAILED}: its process ended with status {self._process.wait()}")


class ChatTemplate:
    """Any thread may use it. One process serves all its calls, unless one of them ends it."""

    def __init__(self, text: str, special_tokens: dict[str, str]) -> None:
        self._text, self._special_tokens, self._lock = text, special_tokens, threading.Lock()
        self._worker: _Worker | None = None

    def render(self, messages: list[dict[str, str]]) -> str:
        job = {
            "template": self._text,
            "names": {**self._special_tokens, "messages": messages},
            "most_characters": _ADDED_CHARACTERS + 2 * sum(len(m["content"]) for m in messages),
        }
        with self._lock:
            worker = self._worker
            if not (worker and worker.end.alive and worker.parent == os.getpid()):
                worker = self._worker = _Worker()
            try:
                answer = worker.ask(job)
            except BaseException:  # after Ctrl-C too, or the next call would get this answer
                worker.end()
                raise
        if "error" in answer:
            raise InputError(f"{_FAILED}: {answer['error']}")
        return answer["text"]
