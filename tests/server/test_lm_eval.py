"""lm-eval through the server, beside its transformers backend. It needs `lm-eval[api,hf]`."""

import json

import pytest

from tests.server.process import serving

lm_eval = pytest.importorskip("lm_eval")

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of soup", "Rome"]),
    ("Water freezes at", ["zero degrees Celsius", "noon"]),
    ("A fox 🦊 is a kind of", ["animal", "café naïve", "spreadsheet"]),
    ("She counted: " + "one, two, three. " * 12 + "one, two,", ["three", "seven hundred"]),
]


def log_likelihoods(folder, backend, arguments):
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(
        backend, arguments, ["local"], batch_size=4, device="cpu", task_manager=manager
    )
    return [own for sample in results["samples"]["local"] for own in sample["filtered_resps"]]


@pytest.mark.hub
def test_log_likelihoods_match_those_of_transformers(smollm2, tmp_path):
    rows = [json.dumps({"question": text, "choices": choices}) for text, choices in QUESTIONS]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    with serving("smollm2-135m", "--weights", smollm2, "--device=cpu", "--cache-gb=0.2") as server:
        arguments = {"model": "smollm2-135m", "base_url": f"{server.url}/v1/completions"}
        ours = log_likelihoods(tmp_path, "local-completions", arguments)
    theirs = log_likelihoods(tmp_path, "hf", {"pretrained": smollm2, "dtype": "float32"})
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    errors = [abs(own / other - 1) for (own, _), (other, _) in zip(ours, theirs, strict=True)]
    print(f"the largest relative difference of {len(errors)} is {max(errors):.2g}")
    assert len(errors) == 10 and max(errors) < 1e-4
