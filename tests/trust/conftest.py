import pytest

from aimdo.core.garbage import Leftovers


@pytest.fixture(autouse=True)
def no_collection_for_a_new_model(monkeypatch):
    """These tests offload thousands of models, each on a new pager. `test_leftovers.py` covers the collection."""
    monkeypatch.setattr(Leftovers, "collect_for_new_model", Leftovers.do_deferred)
