"""What the first release (commit 45cf2ab) pickled, in one process, still loads."""

import pickle
from pathlib import Path

import globalmode as gm
from globalmode import sbp


def test_public_objects_load_whole():
    loaded = pickle.loads(Path(__file__).with_name("first_release.pkl").read_bytes())
    assert loaded["tensor"].tolist() == [0, 1, 2]
    assert loaded["placement"] == gm.placement("cpu", [0])
    assert loaded["sbp"] == [sbp.split(1), sbp.broadcast, sbp.partial_sum]
    assert loaded["rule"].bind([(2, 3), (3, 4)]).sums == {"k"}
    assert loaded["trace"].split_fraction == 1
    assert str(loaded["trace"]).startswith("a.py:8: all_reduce x, 4 bytes sent\na.py:9: aten.median")
