import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from torch.nn import functional as F

from hierloss import CascadeDecoder, CascadeTemplate, Hierarchy
from hierloss._core.loss import ova_hinge
from hierloss.methods._rivals import _bep_hinge, _cs_hinge, _lead_of_best, _spell
from tests.reference import grid_scores, random_tree, seeds, trees

TREE = Hierarchy.from_paths(["a", "b > c", "b > d"])


def ova(tree, **changes):
    options = {"loss": ova_hinge, "predictor": lambda u: u.max(1), "thresholds": 0.25}
    return CascadeTemplate(tree, **options | changes)


def draw(cascade, seed, *rows):
    return [grid_scores(seed + size, *rows, size) for size in cascade.level_sizes]


@given(trees(), seeds)
def test_with_one_vs_all_it_is_the_papers_cascade(ref, seed):
    cascade = ova(ref.tree)
    scores, target = draw(cascade, seed, 2, 3), ref.targets(6, seed).view(2, 3)
    rows = [[u.flatten(0, 1)[row].tolist() for u in scores] for row in range(6)]
    losses = [ref.loss(levels, y) for levels, y in zip(rows, target.flatten().tolist(), strict=True)]
    assert cascade.loss(scores, target, reduction="none").tolist() == [losses[:3], losses[3:]]
    answers = [ref.decode(levels, [0.25] * ref.height) for levels in rows]
    assert cascade(scores).tolist() == [answers[:3], answers[3:]]

    target[0, 0] = -1
    assert cascade.loss(scores, target, reduction="sum", ignore_index=-1) == sum(losses[1:])
    assert cascade.loss(scores, target, ignore_index=-1).item() == pytest.approx(sum(losses[1:]) / 5)


@given(trees(), seeds)
def test_tuning_is_the_decoders_and_never_worse_than_the_start(ref, seed):
    cascade = ova(ref.tree, thresholds=CascadeDecoder(ref.tree).thresholds)
    scores, target = draw(cascade, seed, 30), ref.targets(30, seed)
    before = ref.tree.distance(cascade(scores), target).sum()
    cascade.tune(scores, target)
    assert ref.tree.distance(cascade(scores), target).sum() <= before
    assert torch.equal(cascade.thresholds, CascadeDecoder(ref.tree).tune(scores, target).thresholds)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("loss", "predictor"), [(_cs_hinge, _lead_of_best), (_bep_hinge, _spell)])
def test_the_best_scores_decode_to_the_best_answer(loss, predictor, seed):
    ref = random_tree(seed, size=6, internal_labels=True)
    torch.manual_seed(seed)
    p = (2 * torch.randn(30, ref.n)).softmax(1)
    mass = p @ ref.tree.multi_hot(torch.arange(ref.n))
    p = p[((torch.cat([p, mass], 1) - 0.5).abs() > 0.05).all(1)]  # near ½ the descent is slow
    cascade = CascadeTemplate(ref.tree, loss=loss, predictor=predictor, thresholds=0.5)
    widths = [size if loss is _cs_hinge else (size - 1).bit_length() for size in cascade.level_sizes]
    scores = [torch.zeros(len(p), 1, width, requires_grad=True) for width in widths]
    optimizer = torch.optim.SGD(scores, lr=0.2)
    for _ in range(150):
        optimizer.zero_grad()
        every_label = [u.expand(-1, ref.n, -1) for u in scores], torch.arange(ref.n).expand_as(p)
        (p * cascade.loss(*every_label, reduction="none")).sum().backward()
        optimizer.step()
    assert cascade(scores)[:, 0].tolist() == [ref.best_answer(row) for row in p.tolist()]


@pytest.mark.parametrize("answer", [(9.0, 3), (9.0, -1), (torch.nan, 1)])
def test_a_class_from_outside_the_level_or_a_nan_abstains(answer):
    cascade = ova(TREE, predictor=lambda u: (u[:, 0], u[:, 1].long()), thresholds=-5)
    scores = [torch.tensor([answer]), torch.tensor([[9.0, 5]])]
    assert cascade(scores).tolist() == [0]
    assert cascade.tune(scores, TREE.encode(["a"]))(scores).tolist() == [0]


def test_mistakes_are_named():
    scores, target = [torch.zeros(2, 3), torch.zeros(2, 5)], TREE.encode(["a", "c"])
    with pytest.raises(ValueError, match=r"loss must give one value per row, shape \[2\], got \[\]"):
        ova(TREE, loss=F.cross_entropy).loss(scores, target)
    with pytest.raises(TypeError, match="confidence, integer classes"):
        ova(TREE, predictor=lambda u: (u.argmax(1), u.amax(1)))(scores)
    with pytest.raises(ValueError, match="split_levels"):
        ova(TREE)(scores[1])
    with pytest.raises(ValueError, match="list of 2 tensors, one per level, got 1"):
        ova(TREE)(scores[:1])
    with pytest.raises(ValueError, match="differ in rows"):
        ova(TREE)([scores[0], scores[1][:1]])
    with pytest.raises(ValueError, match="needs a target of shape"):
        ova(TREE).tune(scores, target[:1])


def test_the_examples_in_the_docs_print_what_they_say(capsys):
    page = (Path(__file__).parents[2] / "docs" / "choosing-a-method.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised and capsys.readouterr().out.splitlines() == promised
