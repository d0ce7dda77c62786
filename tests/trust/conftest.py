import pytest

from aimdo.core.garbage import Garbage


@pytest.fixture(autouse=True)
def no_collection_for_a_new_model(monkeypatch):
    """These tests offload thousands of models, each on a new pager. `test_garbage.py` covers the collection."""
    monkeypatch.setattr(Garbage, "collect_if_affordable", lambda self: None)
