"""What every metric promises as a torchmetrics `Metric`."""

import pickle
from datetime import timedelta
from functools import partial

import pytest
import torch
from matplotlib import pyplot as plt
from torch import distributed
from torchmetrics import MetricCollection

from hierloss import Hierarchy, metrics
from hierloss.metrics._trees import summarize

TREE = Hierarchy.from_paths(["a > c", "a > d", "b > e", "b > f"])
SAME_SIZE = Hierarchy.from_edges([("a", "c"), ("a", "d"), ("a", "e", 0.3), ("b", "f")])
ON_NODES = [
    metrics.TreeDistance,
    metrics.Correctness,
    metrics.MeanDepth,
    *(partial(metrics.Accuracy, average=average) for average in ("micro", "macro")),
    *(partial(kind, level=j) for kind in (metrics.LevelAccuracy, metrics.ConfusionMatrix) for j in (1, 2)),
    *(
        partial(kind, average=average)
        for kind in (metrics.HierarchicalPrecision, metrics.HierarchicalRecall, metrics.HierarchicalFScore)
        for average in ("micro", "samples", "nodes")
    ),
]
ON_LOGITS = [metrics.RankingError, *(partial(metrics.TreeDistanceAtK, k=k) for k in (1, 2))]
every_metric = pytest.mark.parametrize(
    "make", ON_NODES + ON_LOGITS, ids=lambda make: type(make(TREE)).__name__
)


def rows(make, *shape, seed=0):
    draw = partial(torch.randint, len(TREE), generator=torch.Generator().manual_seed(seed))
    return draw((*shape, 4)).float() if make in ON_LOGITS else draw(shape), draw(shape)


def test_every_public_metric_is_under_contract():
    of_sets = {"MicroAveragePrecision", "NdcgAtK", "PrecisionAtK", "RecallAtK", "SetDistance", "SetF1"}
    assert {type(make(TREE)).__name__ for make in ON_NODES + ON_LOGITS} == set(metrics.__all__) - of_sets


@every_metric
def test_any_leading_dimensions(make):
    preds, target = rows(make, 2, 3)
    one_by_one = make(TREE)
    for row in zip(preds.flatten(0, 1), target.flatten().to(torch.uint8), strict=True):
        one_by_one.update(*row)
    assert torch.equal(one_by_one.compute(), make(TREE)(preds, target))


@every_metric
@pytest.mark.parametrize("ignore_index", [-100, 0, 3])
def test_ignored_rows_do_not_count_whatever_their_answer(make, ignore_index):
    preds, target = rows(make, 40)
    target[::3] = ignore_index
    kept = target != ignore_index
    preds[~kept] = -100
    expected = make(TREE, ignore_index=None)(preds[kept], target[kept])
    assert torch.equal(make(TREE, ignore_index=ignore_index)(preds, target), expected)


@every_metric
def test_no_rows_give_a_number(make):
    empty, usual = make(TREE)(*rows(make, 0)), make(TREE)(*rows(make, 5))
    assert empty.isfinite().all()
    assert (empty.shape, empty.dtype) == (usual.shape, usual.dtype)


@every_metric
def test_state_is_counts_that_a_cast_and_a_pickle_keep(make):
    metric = pickle.loads(pickle.dumps(torch.nn.Sequential(make(SAME_SIZE)).bfloat16()[0]))
    assert torch.equal(metric(*rows(make, 50)), make(SAME_SIZE)(*rows(make, 50)))
    assert [state.dtype for state in metric.metric_state.values()] == [torch.int64]
    assert not metric.state_dict()


@every_metric
def test_update_never_reads_a_value(make):
    """A meta tensor has no values, so whatever would wait for a GPU fails on it."""
    metric = make(TREE).to("meta")
    metric.update(*(tensor.to("meta") for tensor in rows(make, 5)))
    assert all(tensor.is_meta for tensor in [*metric.buffers(), *metric.metric_state.values()])


@pytest.mark.cuda
@every_metric
def test_cuda_agrees_and_does_not_wait(make):
    metric, batch = make(TREE).cuda(), [tensor.cuda() for tensor in rows(make, 50)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(metric.compute().cpu(), make(TREE)(*rows(make, 50)))


@pytest.mark.parametrize("makers", [ON_NODES, ON_LOGITS], ids=["nodes", "logits"])
def test_a_collection_keeps_metrics_apart_after_a_first_batch_that_leaves_them_equal(makers):
    settings = [(TREE, -100), (SAME_SIZE, -100), (TREE, 3)]
    alone = [make(tree, ignore_index=ignored) for make in makers for tree, ignored in settings]
    alone.append(alone[0].clone())
    collection = MetricCollection({str(i): metric.clone() for i, metric in enumerate(alone)})
    batches = [rows(makers[0], size, seed=size) for size in (0, 30, 31, 32)]
    for feed, batch in zip(
        [collection.update, collection.update, collection, collection.update], batches, strict=True
    ):
        feed(*batch)
        for metric in alone:
            metric.update(*batch)
    found = collection.compute()
    for i, metric in enumerate(alone):
        assert torch.equal(found[str(i)], metric.compute())


def run_rank(rank, folder):
    distributed.init_process_group(
        "gloo", init_method=(folder / "meet").as_uri(), rank=rank, world_size=2, timeout=timedelta(minutes=3)
    )
    found = []
    for make in ON_NODES + ON_LOGITS:
        shared, lopsided = make(TREE), make(TREE)
        shared.update(*(tensor.split([9, 21])[rank] for tensor in rows(make, 30)))
        if rank == 0:
            lopsided.update(*rows(make, 30))
        found.append([shared.compute(), lopsided.compute()])
    summary = summarize(TREE, *rows(None, 30)) if rank == 0 else None
    torch.save((found, summary), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_agree_with_one_even_if_one_has_no_rows(tmp_path, loopback):
    torch.multiprocessing.spawn(run_rank, args=(tmp_path,), nprocs=2)
    (first, summary), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for make, *found in zip(ON_NODES + ON_LOGITS, first, second, strict=True):
        expected = make(TREE)(*rows(make, 30))
        assert all(torch.equal(value, expected) for values in found for value in values)
    assert summary == summarize(TREE, *rows(None, 30))


@pytest.mark.parametrize(
    "make", [make for make in ON_NODES + ON_LOGITS if make(TREE).higher_is_better is not None][::4]
)
def test_plot_shows_the_value(make):
    metric = make(TREE)
    value = metric(*rows(make, 9))
    figure, ax = metric.plot()
    assert ax.lines[0].get_ydata()[0] == value
    plt.close(figure)


def test_direction():
    lower = {type(make(TREE)) for make in ON_NODES + ON_LOGITS if make(TREE).higher_is_better is False}
    assert lower == {metrics.TreeDistance, metrics.TreeDistanceAtK, metrics.RankingError}


def test_confusion_plot_names_the_nodes_that_occur():
    tree = Hierarchy.from_paths([r"$5 \to $9", "b", "unused"])
    metric = metrics.ConfusionMatrix(tree, level=1)
    metric.update(torch.tensor([0, 1, 2, 2]), torch.tensor([1, 1, 2, 2]))
    figure, ax = metric.plot()
    figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["(root)", r"$5 \to $9", "b"]
    assert ax.images[0].get_array().tolist() == [[0, 0, 0], [0.5, 0.5, 0], [0, 0, 1]]
    plt.close(figure)


@pytest.mark.parametrize(
    ("make", "preds", "target", "error", "message"),
    [
        (metrics.TreeDistance, [7], [3], ValueError, "7 is not a node id"),
        (metrics.TreeDistance, [3], [-1], ValueError, "-1 in the target is not a node id"),
        (metrics.TreeDistance, [[3], [4]], [3, 4], ValueError, r"\[2, 1\] and \[2\]"),
        (metrics.TreeDistance, [3.0], [3], TypeError, "preds must hold integers"),
        (metrics.TreeDistance, [3], [True], TypeError, "target must hold integers"),
        (metrics.RankingError, [[0.0] * 7], [3], ValueError, "one logit for each of tree.labels"),
        (metrics.RankingError, [[0.0] * 4], [3, 4], ValueError, "needs a target of shape"),
    ],
)
def test_bad_rows_are_refused(make, preds, target, error, message):
    with pytest.raises(error, match=message):
        make(TREE).update(torch.tensor(preds), torch.tensor(target))


@pytest.mark.parametrize(
    ("make", "option", "value"),
    [
        (metrics.HierarchicalFScore, "average", "macro"),
        (metrics.Accuracy, "average", "nodes"),
        (metrics.LevelAccuracy, "level", 0),
        (metrics.ConfusionMatrix, "level", 3),
        (metrics.TreeDistanceAtK, "k", 5),
        (metrics.TreeDistanceAtK, "k", 1.5),
    ],
)
def test_bad_options_are_refused(make, option, value):
    with pytest.raises(ValueError, match=f"{option} must be .* got {value!r}"):
        make(TREE, **{option: value})
