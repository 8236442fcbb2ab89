import pytest

import pipeline_checks as pc


@pytest.fixture
def blamed():
    """The code and the stage of each finding of an audit."""
    return lambda *given, **hints: [(f.code, f.stage) for f in pc.audit(*given, **hints).findings]
