"""What the benchmark reports, apart from the times themselves."""

import numpy as np
import pytest
import torch

from benchmarks.speed import fused, heads
from benchmarks.speed.measure import Cost, Row, Setting, peak_memory
from hierloss import Hierarchy

CPU = torch.device("cpu")


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        kept = torch.empty(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(5000, dtype=torch.uint8)
        return kept, torch.from_numpy(np.empty(300, np.uint8))

    assert peak_memory(call, CPU) == 6300


@pytest.mark.parametrize(
    ("of_memory", "cells"), [(False, "2 ms | 8 ms | 0.250 | ≤ 0.3, met"), (True, "0.500 | ≤ 0.3, **missed**")]
)
def test_a_row_is_judged_by_its_ratio(of_memory, cells):
    assert cells in Row("a", "b", Cost(0.002, 10**6), Cost(0.008, 2 * 10**6), 0.3, "", of_memory).markdown()


def test_active_scores_are_those_with_a_gradient():
    tree = Hierarchy.from_paths(["a", "b", "c", "d"])
    scores = torch.tensor([[9, 2, 0, -2, -2], [9, -2, 3, 0, -2.0]])
    head = heads.Trained(tree, torch.eye(5), torch.zeros(5), scores, tree.encode(["a", "c"]))
    assert fused._activity(head) == "37.5% in 50.0% of columns; 50% of rows wrong"


def test_the_gpu_comparison_runs_on_a_small_trained_head(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(fused, "find_spec", lambda name: None)
    monkeypatch.setattr(heads, "BATCH", 8)
    monkeypatch.setattr("hierloss._core.fused.linear._CPU_BLOCK", 2**20)
    setting = Setting(CPU, tmp_path, tmp_path, rounds=1)
    rows = list(fused._on_gpu(fused._batch(heads.generated(1, setting), 8), setting))
    assert sorted(row.target for row in rows if row.target) == [0.1, 1 / 3, 1.5]
