import pytest

from patchimp._folders import lock
from patchimp._store import storage


@pytest.fixture(autouse=True)
def small_chunks_and_quick_beats(monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_BYTES", 6000)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
