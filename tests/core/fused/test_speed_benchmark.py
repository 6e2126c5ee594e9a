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
    ("of_memory", "cells"), [(False, "2 ms | 8 ms | 0.250 | ≤ 0.3 |"), (True, "0.500 | ≤ 0.3 |")]
)
def test_a_row_gives_its_ratio_of_time_or_memory(of_memory, cells):
    assert cells in Row("a", "b", Cost(0.002, 10**6), Cost(0.008, 2 * 10**6), 0.3, "", of_memory).markdown()


def test_active_scores_are_those_with_a_gradient():
    tree = Hierarchy.from_paths(["a", "b", "c", "d"])
    scores = torch.tensor([[9, 2, 0, -2, -2], [9, -2, 3, 0, -2.0]])
    head = heads.Trained(tree, torch.eye(5), torch.zeros(5), scores, tree.encode(["a", "c"]))
    assert fused._activity(head) == "37.5% in 50.0% of columns; 50% of rows wrong"


def test_the_gpu_comparison_runs_calls_that_give_the_plain_gradients(tmp_path, monkeypatch):
    def race(calls, setting):
        results.update({name: call() for name, call in calls.items()})
        return {name: Cost(1 + ("compile" not in name), 1) for name in calls}

    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(fused, "find_spec", lambda name: None)
    monkeypatch.setattr(fused, "race", race)
    monkeypatch.setattr(heads, "BATCH", 8)
    monkeypatch.setattr("hierloss._core.fused._CPU_BLOCK", 2**20)
    setting, results = Setting(CPU, tmp_path, tmp_path, rounds=1), {}
    head = fused._batch(heads.generated(1, setting), 8)
    rows = list(fused._on_gpu(head, setting))
    expected = fused._calls(head)[fused._PLAIN]()
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close([gradient.to_dense() for gradient in results[fused._SPARSE]], list(expected))
    assert ["compile" in row.rival for row in rows if row.target == 1 / 3] == [True]  # the faster rival
