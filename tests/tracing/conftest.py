import numpy as np
import pytest

from fixtures.data import photos
from fixtures.files import write_image_folders


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """The paths and labels of 120 different pictures."""
    images, labels = photos(120)
    return np.array(
        write_image_folders(tmp_path_factory.mktemp("pictures"), images, labels)
    ), labels
