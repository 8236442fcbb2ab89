import contextlib

import pytest

import pipeline_checks as pc


@pytest.fixture
def fails():
    """`with fails(code, *phrases):` expects a finding of that code that says all the phrases."""

    @contextlib.contextmanager
    def fails(code, *phrases):
        with pytest.raises(pc.PipelineAssertionError) as failure:
            yield failure
        said = [str(finding) for finding in failure.value.findings if finding.code == code]
        assert said, f"no {code} in:\n{failure.value}"
        for phrase in phrases:
            assert phrase in "\n".join(said)

    return fails
