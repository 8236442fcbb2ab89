"""Unchanged training scripts: the fault is named, the fix is clean, and no model is written."""

import importlib.util

import pytest

CASES = {
    "keras_tf_data.py": ("tensorflow", "frozen-shuffle"),
    "keras_arrays.py": ("tensorflow", "unseen-class"),
    "tf_loop.py": ("tensorflow", "leakage"),
    "torch_loop.py": ("torch", "frozen-shuffle"),
    "lightning_fit.py": ("lightning", "leakage"),
    "trainer.py": ("transformers", "bad-labels"),
}


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("script", CASES)
def test_script(command, script, fixed):
    needs, fault = CASES[script]
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    result = command(script, *["--fixed"] * fixed)
    assert (result.status, result.codes) == ((0, []) if fixed else (1, [fault]))
    assert ("0 findings" if fixed else f"{fault}: ") in result.text
    assert not result.new_files and "undecided" not in result.text


def test_an_epoch_that_outlasts_the_budget_is_ended_early_and_still_shows_its_order(command):
    result = command("--max-seconds", "15", "torch_loop.py", "--slow")
    assert (result.status, result.codes) == (1, ["frozen-shuffle"])
    assert "ended early" in result.text and "Put back: model.pt." in result.text
