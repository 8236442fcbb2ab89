"""`help()` is enough to use each public name: every argument is explained, and its example runs."""

import doctest
import inspect

import numpy as np
import pytest

import pipeline_checks as pc


@pytest.mark.parametrize("name", pc.__all__)
def test_help_explains_each_argument_and_has_an_example_that_runs(name):
    public = getattr(pc, name)
    text = inspect.getdoc(public)
    if inspect.isfunction(public):
        for parameter in inspect.signature(public).parameters.values():
            assert parameter.kind is not parameter.VAR_KEYWORD
            assert f"\n    {parameter.name}: " in text
    example = doctest.DocTestParser().get_doctest(text, {"np": np, "pc": pc}, name, None, 0)
    said = []
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
        example, out=said.append
    )
    assert tried and not failed, "".join(said)
