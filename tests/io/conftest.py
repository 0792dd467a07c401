from collections import Counter

import pytest

from fullres.io.readers.source import ImageSource


@pytest.fixture
def decoded(monkeypatch):
    """Counts how often each box of any file is decoded in this process."""
    counts, read = Counter(), ImageSource.read

    def counting(source, box):
        counts[box] += 1
        return read(source, box)

    monkeypatch.setattr(ImageSource, "read", counting)
    return counts
