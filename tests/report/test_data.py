"""The page's view of the data, and keeping the user's samples out of it."""

import base64
import html
import io
import re

import numpy as np
import pytest
from PIL import Image

from pipeline_checks.report import files
from tests.report.test_option import run_pytest

SUITE = """
import numpy as np

import pipeline_checks as pc

rng = np.random.default_rng(0)
PICTURES = np.repeat(rng.integers(0, 256, (120, 32, 32, 1), "uint8"), 3, 3)
MASKS = np.zeros((120, 32, 32), "int64")
MASKS[:, :, :16] = 1
TEXTS = np.array([f"private <b>note</b> number {n} of a patient" for n in range(120)])


def batches(*arrays):
    return lambda: [[a[i] for a in arrays] for i in np.split(rng.permutation(100), 10)]


def test_masks():
    pc.audit(batches(PICTURES, MASKS), validation=[[PICTURES[97:], MASKS[97:]]])


def test_texts():
    pc.audit(batches(TEXTS, np.arange(120) % 2))
"""


def page_of(folder, *options):
    result = run_pytest(folder, "--pipeline-report=r.html", *options, test_it=SUITE)
    assert result.returncode == 0, result.stdout
    return (folder / "r.html").read_text("utf-8")


def samples_in(page):
    """The plots are far larger than the pictures of samples."""
    streams = map(base64.b64decode, re.findall('src="data:image/png;base64,(.*?)"', page))
    pictures = (Image.open(io.BytesIO(stream)) for stream in streams)
    return [np.asarray(each, int) for each in pictures if each.size == (160, 160)]


def test_the_page_shows_pictures_with_their_masks_texts_leaves_and_classes(tmp_path):
    page = page_of(tmp_path)
    assert len(samples_in(page)) > 8
    for picture in samples_in(page):  # grey, but for the half that the mask tints
        assert np.ptp(picture[:, :80], axis=2).all()
        assert not np.ptp(picture[:, 80:], axis=2).any()
    assert "private &lt;b&gt;note&lt;/b&gt; number" in page
    for shown in ("(32, 32, 3)", "uint8", "0 to 255", "50 (50%)", "leakage"):
        assert shown in html.unescape(page)


def test_samples_can_be_left_out(tmp_path):
    page = page_of(tmp_path, "--pipeline-no-samples")
    assert not samples_in(page)
    assert "private" not in page
    assert "(32, 32, 3)" in page


def test_a_failed_write_leaves_the_earlier_report_whole(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "r.md", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("earlier")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            files.write(path, "x" * (2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
