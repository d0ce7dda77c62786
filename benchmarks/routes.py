"""Recorded routing of mixtures of experts, and what an LRU cache misses on it.

A *step* lists the experts that each layer uses, as an array with a row for each layer.
"""

import csv
import gzip
from collections import OrderedDict, defaultdict

import numpy


def read(path):
    """Return the decoded tokens of a route trace of BigMoeOnEdge, as an array by token, layer and slot."""
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(line for line in file if line[0] != "#") if row["phase"] == "1"]
    tokens = defaultdict(lambda: defaultdict(list))
    for row in rows:
        tokens[int(row["step"])][int(row["layer"])].append(int(row["expert"]))
    return numpy.array([list(layers.values()) for layers in tokens.values()])


def lru_misses(steps, capacity):
    """Return how many experts each step misses, in a cache with room for `capacity` of them."""
    cache, misses = OrderedDict(), []
    for step in steps:
        misses.append(0)
        for key in dict.fromkeys((layer, int(expert)) for layer, experts in enumerate(step) for expert in experts):
            misses[-1] += cache.pop(key, None) is None
            cache[key] = True
            if len(cache) > capacity:
                cache.popitem(last=False)
    return misses
