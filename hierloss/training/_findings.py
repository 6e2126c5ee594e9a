"""A run's results as the report takes them."""

from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import CUTS, Chains
from hierloss._classifier.job import APPROXIMATE
from hierloss._report import Findings, OperatingPoint
from hierloss._settings import Settings
from hierloss.training._results import FULL_CODE_PRECISIONS, Results
from hierloss.training._start import Start

_PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


def findings_of(results: Results, settings: Settings, start: Start | None) -> Findings:
    tree, corpus, evidence, source = results.tree, results.corpus, results.evidence, results.corpus.source
    recalled = evidence.agreement.isfinite()
    chains = Chains(evidence.nodes, evidence.probabilities.masked_fill(recalled[:, None], 1))

    def point(nodes: Tensor) -> OperatingPoint:
        answered = nodes != tree.root
        correct = is_correct(tree, nodes, results.target)[answered]
        return OperatingPoint(*(float(x.double().mean()) for x in (answered, correct, tree.levels[nodes])))

    def promised(precision: float) -> OperatingPoint | None:
        if (rule := results.rule_for(precision)) is None:
            return None
        answers = results.judge.answer(results.cases, rule)
        return point(answers.nodes.masked_fill(answers.flagged, tree.root))

    changes = {"carried over": source.concordance.changes()} if source.concordance else {}
    changes |= start.revision.changes() if start else {}
    kind = settings.encoder.kind
    encoder = type(settings.given_encoder).__name__ if kind == "own" else kind
    depths = [None, *range(1, tree.height)]
    return Findings(
        tree=tree,
        method=settings.method.name,
        encoder=settings.start_from or getattr(settings.encoder, "name", encoder),
        split="test" if results.split == "test" else "validation",
        rows=corpus.rows,
        notes=corpus.notes + [APPROXIMATE] * results.model.memory.approximate,
        reading=source.taxonomy.description if source.taxonomy else "",
        target=results.target,
        prediction=results.answers.nodes,
        confidence=results.answers.confidence,
        texts=results.texts,
        places=[(source.files[file], line) for file, line in results.rows.places.tolist()],
        history=results.history,
        folds=corpus.fold_count > 0,
        best_epoch=results.best.epoch,
        tradeoff=[point(chains.answer(cut, tree.root)) for cut in CUTS[::4].tolist()],
        promises={precision: promised(precision) for precision in _PRECISIONS},
        coded={level: {p: results.coded(p, level) for p in FULL_CODE_PRECISIONS} for level in depths},
        constant=results.constant,
        earlier=results.earlier,
        changes={kind: lines for kind, lines in changes.items() if lines},
    )
