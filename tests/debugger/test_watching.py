"""`view SPEC`, as its files are saved."""

import pytest

from mpkspec import InputError
from mpkspec.tools.watched_spec import WatchedSpec
from mpkspec.tui.app import Viewer
from tests.debugger.test_viewer import in_a_loop, press

BASE = """\
params: {size: 512}
model:
  - x: {op: embed, in: tokens, weight: table, rows: 64, size: 512}
  - y: {op: linear, in: x, weight: wide, size: size}
  - logits: {op: linear, in: y, weight: head, size: 64}
"""


@in_a_loop
async def test_a_saved_spec_is_simulated_again_and_compared(tmp_path):
    (base := tmp_path / "base.yaml").write_text(BASE)
    (spec := tmp_path / "mine.yaml").write_text("extends: base.yaml\n")
    watched = WatchedSpec(str(spec), (), None)
    async with Viewer(watched.trace, None, watched).run_test(size=(100, 30)) as pilot:
        app = pilot.app

        async def save(path, text, keys=""):
            """As editors do, by way of another file."""
            (new := tmp_path / "new").write_text(text)
            new.replace(path)
            app.watcher.look()
            await press(pilot)
            return await press(pilot, keys)

        assert "Saved" not in await press(pilot)
        before_ns = app.step.length_ns
        screen = await save(base, BASE.replace("{size: 512}", "{size: 65536}"))
        after_ns = app.step.length_ns
        assert after_ns > 2 * before_ns
        assert f"Saved: {before_ns / 1e3:.1f} µs → {after_ns / 1e3:.1f} µs (+" in screen
        assert "- params: {size: 512}\n+ params: {size: 65536}" in screen
        assert "The other is mine, SIMULATED" in await press(pilot, "6")
        assert app.other_totals.step_ns == before_ns

        screen = await save(spec, "extends: base.yaml\nparams: {sise: '[/red]'}\n", "1")
        assert "Still showing the last version" in screen and "[/red]" in screen
        spec.unlink()
        app.watcher.look()
        assert "Still showing" in await press(pilot) and app.step.length_ns == after_ns

        screen = await save(spec, "extends: base.yaml\nparams: {size: 512}\n")
        assert "+ params: {size: 512}" in screen and app.step.length_ns == before_ns
        assert not watched.was_saved()

        screen = await save(spec, "extends: base.yaml\ndraft: {model: ngram}\n")
        assert "round32" in screen and " tokens a round." in screen
        assert "The other is mine" in await press(pilot, "6")


def test_a_newly_extended_file_is_watched_although_it_has_an_error(tmp_path):
    (spec := tmp_path / "mine.yaml").write_text(BASE)
    watched = WatchedSpec(str(spec), (), None)
    (base := tmp_path / "base.yaml").write_text(BASE.replace("op: embed", "op: embedd"))
    spec.write_text("extends: base.yaml\n")
    with pytest.raises(InputError, match="embedd"):
        watched.reload()
    assert not watched.was_saved()
    base.write_text(BASE)
    assert watched.was_saved()
