import pytest

from hierloss._core import fused


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """Even a tiny problem then spans several blocks."""
    monkeypatch.setattr(fused, "_CPU_BLOCK", 500)
