"""What transformers' `Trainer` needs for the model: a start for its head, and its figures."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, distributed
from torch.utils.data import DataLoader, IterableDataset

from hierloss._calibration.temperature import fit_logit_scale
from hierloss._core.hierarchy import Hierarchy, full_labels
from hierloss._core.targets import Classes, checked_classes
from hierloss._core.tree_module import check_tree
from hierloss.encoders._encoder import evaluating
from hierloss.hf._model import HierarchicalModel, check_class_names
from hierloss.methods import Cascade
from hierloss.metrics._trees import summarize

# The sample of training rows from which a new head starts.
_ROWS_PER_LABEL, _FEWEST_ROWS, _MOST_ROWS = 16, 2_000, 100_000
_SHARPEST = 2.0  # beyond this factor, the training rows' loss is too small to teach the body


def compute_metrics(
    tree: Hierarchy, *, partial_labels: bool = False, classes: Classes | None = None
) -> Callable[[Any], dict[str, float]]:
    """A `compute_metrics` for the `Trainer`, which gives `tree_distance` and the other figures of a run.

    `accuracy` counts an answer that is a broader node as wrong. `top1_accuracy` is that of the likeliest
    label, which is what a flat model's accuracy is.

    Args:
        tree: The model's labels.
        partial_labels: As the model has it. Rows that are labelled with an inner node are then left out.
        classes: As the model has it, for soft targets.
    """
    check_tree(tree)

    def figures(evaluation: Any) -> dict[str, float]:
        logits, nodes = (torch.as_tensor(values) for values in evaluation.predictions[:2])
        target = _as_nodes(torch.as_tensor(evaluation.label_ids), tree, classes)
        scored = torch.isin(target, full_labels(tree)) if partial_labels else target != -100
        is_right = tree.labels[logits.argmax(1)] == target
        top1 = {"top1_accuracy": float(is_right[scored].float().mean())}
        return summarize(tree, nodes[scored], target[scored]) | top1

    return figures


class HeadStart(transformers.TrainerCallback):
    """Starts a new head from the class means, which a short run has too few steps to find.

    It also refuses the settings and data with which the `Trainer` would give a wrong model.
    """

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if _own_model(parts["model"]) is None:
            return
        if args.greater_is_better and str(args.metric_for_best_model).endswith("tree_distance"):
            raise ValueError("a lower tree_distance is better, so add greater_is_better=False")
        if args.label_smoothing_factor:
            raise ValueError(
                f"label_smoothing_factor={args.label_smoothing_factor} would replace the model's loss by "
                f"cross-entropy; give from_pretrained label_smoothing={args.label_smoothing_factor} instead"
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model, loader = _own_model(parts["model"]), parts["train_dataloader"]
        if model is None:
            return
        check_class_names(_class_names(loader.dataset), model.tree, "the data set's ClassLabel")
        if state.global_step or not _can_start(model, loader):
            return
        rows_in_run = state.max_steps * args.train_batch_size * args.gradient_accumulation_steps
        wanted = min(_ROWS_PER_LABEL * len(model.tree.labels), rows_in_run * args.world_size, _MOST_ROWS)
        generator = torch.Generator().manual_seed(args.seed)
        sample = torch.randperm(len(loader.dataset), generator=generator)[: max(wanted, _FEWEST_ROWS)]
        batches = DataLoader(
            loader.dataset,
            args.train_batch_size,
            sampler=sample.tolist(),
            collate_fn=loader.collate_fn,
            generator=generator,
        )
        _start(model, batches)
        if distributed.is_available() and distributed.is_initialized():  # a collator may be random
            head = model.classifier.head
            for tensor in (head.weight, head.bias, head.center):
                distributed.broadcast(tensor.detach(), 0)


def _own_model(model: Any) -> HierarchicalModel | None:
    """`model` without PEFT's wrapper, if it is one of ours."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return model if isinstance(model, HierarchicalModel) else None


def _class_names(rows: Any) -> dict[int, str]:
    """Those that a `datasets.Dataset` declares for its labels."""
    features = getattr(rows, "features", None)
    column = (features.get("labels") or features.get("label")) if isinstance(features, dict) else None
    return dict(enumerate(getattr(column, "names", ())))


def _can_start(model: HierarchicalModel, loader: Any) -> bool:
    """Whether the head is new, and is whole on this device, and the rows can be sampled."""
    weight = model.classifier.head.weight
    is_whole = weight.ndim == 2 and not hasattr(weight, "device_mesh")  # FSDP and DeepSpeed shard it
    is_stream = isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__")
    return is_whole and weight.requires_grad and not is_stream and model.has_new_head()


@torch.no_grad()
def _start(model: HierarchicalModel, batches: DataLoader[Any]) -> None:
    with evaluating(model):
        found = list(model.labelled_features(batch for batch in batches if "labels" in batch))
    if not found:
        return
    classes = model.classifier.options.get("classes")
    target = torch.cat([_as_nodes(labels.cpu(), model.tree, classes) for _, labels in found])
    counted = torch.isin(target, model.tree.labels)
    if counted.any():
        head = model.classifier
        features, target = torch.cat([features for features, _ in found])[counted], target[counted]
        scale = _sharpness(head, features, target)
        head.initialize(features, target)
        head.head.weight.mul_(scale)


def _sharpness(head: Cascade, features: Tensor, target: Tensor) -> float:
    """The factor that calibrates the class means' logits, which are too unsure, on a fifth of the rows."""
    held_out = torch.arange(len(target)) % 5 == 4
    held_out &= torch.isin(target, target[~held_out])
    if not held_out.any():
        return 1.0
    head.initialize(features[~held_out], target[~held_out])
    rows = zip(features[held_out].split(256), target[held_out].to(features.device).split(256), strict=True)
    return min(max(float(fit_logit_scale(head.tree.labels, head.label_logits, list(rows))), 1), _SHARPEST)


def _as_nodes(target: Tensor, tree: Hierarchy, classes: Classes | None) -> Tensor:
    """A node id for each row: of a soft target, its likeliest."""
    if target.ndim != 2 or not target.is_floating_point():
        return target
    if target.shape[1] != len(tree.labels):
        return target.argmax(1)
    return checked_classes(classes, tree, "a soft target's columns")[target.argmax(1)]
