"""The table of features that cannot be used together."""

import itertools
from pathlib import Path

import pytest

from kvserver.errors import Mismatch
from kvserver.features import CONFLICTS, Feature, conflict, job_features, require_compatible

PAIRS = [frozenset((row.feature, other)) for row in CONFLICTS for other in row.others]


def test_just_the_listed_pairs_are_refused_in_either_order():
    assert len(PAIRS) == len(set(PAIRS))
    for pair in itertools.permutations(Feature, 2):
        reason = conflict(*pair, None)
        assert (reason is not None) == (frozenset(pair) in PAIRS)
        assert reason is None or all(feature.value in reason for feature in pair)


def test_the_docs_list_the_same_pairs():
    page = (Path(__file__).parent.parent / "docs/guarantees.md").read_text()
    section = page.split("## Which features combine")[1].split("\n## ")[0].replace("`", "")
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    pairs = [{Feature(name), Feature(other)} for name, others, _ in rows for other in others.split(", ")]
    assert set(map(frozenset, pairs)) == set(PAIRS)


def test_a_persistent_store_has_replicas_and_takes_in_servers():
    job = job_features(elastic=True, asynchronous=False, deterministic=True)
    assert conflict(Feature.PERSISTENT, Feature.REPLICAS, Feature.SERVER_CHANGES, *job) is None


def test_a_refusal_has_the_callers_class_of_error_and_the_reason():
    job = job_features(elastic=False, asynchronous=True, deterministic=True)
    with pytest.raises(Mismatch, match=r"dist_async cannot be used with deterministic.* of arrival"):
        require_compatible(*job)
    with pytest.raises(RuntimeError, match="needs an elastic job"):
        require_compatible(Feature.QUORUM, Feature.FIXED_SIZE, error=RuntimeError)
