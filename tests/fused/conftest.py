import pytest

from hierloss._core.fused import linear


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """Even a tiny problem then spans several blocks."""
    monkeypatch.setattr(linear, "_CPU_BLOCK", 500)
