"""Small helpers that know nothing of paging."""
