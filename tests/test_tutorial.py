"""Follows docs/tutorial.md: writes its files, applies its diffs, and runs its commands."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
MEASURED = r"[0-9][0-9,]*\.[0-9]+(?:e[-+][0-9]+)?"


def as_pattern(shown):
    """A line of `...` stands for any lines, and an error or a time for any other."""
    lines = (
        r"(?:.*\n)*"
        if line == "..."
        else MEASURED.join(map(re.escape, re.split(MEASURED, line))) + "\n"
        for line in shown.splitlines()
    )
    return "".join(lines)


def apply_diff(diff):
    header, *lines = diff.splitlines(keepends=True)
    path = Path(header.removeprefix("---").strip())
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_tutorial(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TUTORIAL.with_name("traces"), tmp_path, dirs_exist_ok=True)
    statuses, shown_statuses = [], []
    for kind, block in re.findall(
        r"^```(\w*)\n(.*?)^```", TUTORIAL.read_text("utf-8"), re.M | re.S
    ):
        if kind == "diff":
            apply_diff(block)
        elif kind != "console":
            Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            match shlex.split(command):
                case ["python", script]:
                    runpy.run_path(script)
                    printed = "".join(capsys.readouterr())
                case ["cat", name]:
                    printed = Path(name).read_text()
                case ["echo", "$?"]:
                    shown_statuses[-1], printed = int(shown), f"{statuses[-1]}\n"
                case [program, *arguments]:
                    assert program == "mpkspec"
                    status, output, errors = cli(*arguments)
                    statuses.append(status)
                    shown_statuses.append(0)
                    printed = output + errors
            assert re.fullmatch(as_pattern(shown), printed), f"$ {command}\n{printed}"
    assert statuses == shown_statuses and 1 in statuses
