"""The transformers model: any text model's body, and a `Cascade` on the mean of its tokens.

Its saved `config.json` wraps that of its body in a model type of its own. Under the body's type, such as
`bert`, the Auto classes would build that architecture's own classifier, and answer from its random head. A
type that they do not know, they refuse.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils import ModelOutput

from hierloss._core.hierarchy import Hierarchy
from hierloss._upgrade import FORMAT, check_format
from hierloss.encoders._encoder import batch_to, evaluating
from hierloss.encoders._pretrained import SAVED_TYPE, auto_class, check_complete, freeze_unused, read_config
from hierloss.methods import Cascade

# PEFT saves a model's name with its adapters. Given the plain name of the body, `pipeline` would put them on
# that architecture's own classifier, and answer from its random head. This name it refuses.
_NEW_HEAD_ON = "hierloss.hf:"
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


class SavedConfig(transformers.PreTrainedConfig):
    """What `AutoConfig` gives for such a folder. The model's own config is its `body`."""

    model_type = SAVED_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        wants_unused, settings = options.pop("return_unused_kwargs", False), config_dict["body"]
        body_class: Any = transformers.CONFIG_MAPPING[settings["model_type"]]
        body, unused = body_class.from_dict(settings, return_unused_kwargs=True, **options)
        config = cls(id2label=body.id2label)
        config.body = body
        return (config, unused) if wants_unused else config


@contextmanager
def written_wrapped(config: Any) -> Iterator[None]:
    """Meanwhile `config` is written as the `body` of a `SavedConfig`.

    Rewriting the file would come too late for `save_pretrained(push_to_hub=True)`, and run on every rank.
    """
    plain = type(config)

    def to_json_string(self: Any, *args: Any, **options: Any) -> str:
        body = json.loads(plain.to_json_string(self, *args, **options))
        return json.dumps({"model_type": SAVED_TYPE, "body": body}, indent=2) + "\n"

    config.__class__ = type(plain.__name__, (plain,), {"to_json_string": to_json_string})
    try:
        yield
    finally:
        config.__class__ = plain


class AutoModelForHierarchicalClassification:
    """Opens a text model with a `Cascade` on the mean of its tokens, as the other Auto classes do.

    The model's `labels` are what `Cascade.loss` takes: class indices, on a tree from `from_classes`.
    It gives `loss`, `logits` with a column for each class, and `nodes`, its answers. It has a `tree` and a
    `tune(batches)`, and `save_pretrained` keeps both the tree and the thresholds.
    """

    @staticmethod
    @torch.inference_mode(False)  # a probe's gradient tells which weights the body needs
    def from_pretrained(name: str | PathLike[str], *, tree: Hierarchy | None = None, **options: Any) -> Any:
        """Open a model. Its own code is never run.

        Args:
            name: A model on huggingface.co or a folder.
            tree: The labels, for a new head. A model that this class saved has its own.
            options: Those of `Cascade`, such as `label_smoothing`, and those that transformers takes. With
                `ignore_mismatched_sizes=True` and another `tree`, a saved model gets a new head.
        """
        name = str(name).removeprefix(_NEW_HEAD_ON)
        if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
            raise ValueError(
                f"{name!r} holds PEFT's adapters alone; open the model that they were trained on, with its "
                "tree, and give both to peft.PeftModel.from_pretrained"
            )
        config = read_config(name, **{key: options[key] for key in _HUB_OPTIONS if key in options})
        if isinstance(options.get("config"), SavedConfig):  # as the Auto classes pass it
            options["config"] = options["config"].body
        is_saved, wants_info = hasattr(config, "hierloss"), options.pop("output_loading_info", False)
        is_other = is_saved and tree is not None and tree.to_dict() != config.hierloss.get("tree")
        renew = is_other and options.get("ignore_mismatched_sizes")
        defaults = {"use_kernels": False} | ({"hierloss": None} if renew else {})
        model, loaded = _model_class(config.__class__).from_pretrained(
            name, tree=tree, output_loading_info=True, **defaults | options
        )
        check_class_names(options.get("id2label") or {}, model.tree, "id2label")
        check_class_names(
            {i: name for name, i in (options.get("label2id") or {}).items()}, model.tree, "label2id"
        )
        absent = {*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])}
        if renew or not is_saved:
            absent -= set(model.classifier.state_dict(prefix="classifier."))
            model.name_or_path = _NEW_HEAD_ON + name
        if renew:
            model.classifier.reset_parameters()
        freeze_unused(model.base_model)
        check_complete(model, absent)
        return (model, loaded) if wants_info else model


def check_class_names(names: Mapping[Any, str], tree: Hierarchy, source: str) -> None:
    """Refuse names by class index that contradict the tree. A name that it does not know proves nothing."""
    for index, name in names.items():
        try:
            node = int(tree.encode([name]))
        except ValueError:
            continue
        if node != int(index):
            raise ValueError(
                f"{source} says that class {index} is {name!r}, but the tree has that as {node}; "
                "give Hierarchy.from_classes or with_classes the classes in the same order"
            )


@dataclass
class _Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    nodes: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class HierarchicalModel(transformers.PreTrainedModel):
    """`_model_class` joins this to an architecture's own base class, which knows how to load its weights."""

    accepts_loss_kwargs = False  # so the Trainer itself divides the loss when it accumulates gradients

    def __init__(self, config: Any, tree: Hierarchy | None = None, **options: Any) -> None:
        super().__init__(config)
        tree, options = _tree_and_options(config, tree, options)
        self.add_module(self.base_model_prefix, auto_class(config).from_config(config))
        self.classifier = Cascade(config.hidden_size, tree, **options)  # the name that PEFT trains and saves
        config.hierloss = {"format": FORMAT, "tree": tree.to_dict(), "options": self.classifier.options}
        config.id2label, config.label2id = dict(enumerate(tree.decode(tree.labels))), None
        self.post_init()

    @property
    def tree(self) -> Hierarchy:
        return self.classifier.tree

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **inputs: Any,
    ) -> _Output:
        if labels is not None and self.training:
            self._check_head_learns()
        features, outputs = self._encode(input_ids, attention_mask, token_type_ids, **inputs)
        loss, logits, nodes = self.classifier.outputs(
            features, None if labels is None else labels.to(features.device)
        )
        return _Output(loss, logits, nodes, outputs.get("hidden_states"), outputs.get("attentions"))

    @torch.no_grad()
    def tune(self, batches: Iterable[Mapping[str, Tensor]]) -> None:
        """Fit the thresholds to validation batches, such as `trainer.get_eval_dataloader()`."""
        with evaluating(self):
            self.classifier.tune(self.labelled_features(batches))

    def labelled_features(self, batches: Iterable[Mapping[str, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        """What the head gets from each batch: its features and its labels."""
        for batch in batches:
            inputs = batch_to(dict(batch), self.device)
            labels = inputs.pop("labels")
            yield self._encode(**inputs)[0], labels

    def has_new_head(self) -> bool:
        """Whether the head was neither trained nor started from class means."""
        return not (self.classifier.head.bias.any() or self.classifier.head.center.any())

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        with written_wrapped(self.config):
            super().save_pretrained(*args, **options)

    def _check_head_learns(self) -> None:
        if torch.is_grad_enabled() and not self.classifier.head.weight.requires_grad and self.has_new_head():
            raise RuntimeError(
                "the model's head is new and frozen, so it would stay random; "
                'add adapters with peft.get_peft_model and a config that has task_type="SEQ_CLS"'
            )

    def _encode(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Any]:
        """The head's features, which have one scale in any architecture, and the body's outputs."""
        inputs |= {"return_dict": True} | (
            {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        )
        outputs = self.base_model(input_ids=input_ids, attention_mask=attention_mask, **inputs)
        states, weight = outputs[0].float(), self.classifier.head.weight
        if attention_mask is not None:
            states = states * attention_mask[:, -states.shape[1] :, None].to(states.device)
        return F.layer_norm(states.sum(1), states.shape[-1:]).to(weight.device, weight.dtype), outputs

    def _init_weights(self, module: nn.Module) -> None:
        """transformers calls this for each module, the innermost first, and marks what it has loaded."""
        if module is self.classifier and not getattr(module.head.weight, "_is_hf_initialized", False):
            module.reset_parameters()

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_model, (type(self.config),), self.__getstate__()


@cache
def _model_class(config_class: type) -> Any:
    body: Any = transformers.MODEL_MAPPING[config_class]
    body = body[0] if isinstance(body, tuple) else body
    base = next(cls for cls in body.__mro__ if cls.__name__.endswith("PreTrainedModel"))
    name = AutoModelForHierarchicalClassification.__name__  # `pipeline` knows what it supports by name
    attributes = {"config_class": config_class, "base_model_prefix": base.base_model_prefix or "model"}
    return type(name, (HierarchicalModel, base), attributes | {"__module__": __name__})


def _empty_model(config_class: type) -> Any:
    return object.__new__(_model_class(config_class))


def _tree_and_options(
    config: Any, tree: Hierarchy | None, options: dict[str, Any]
) -> tuple[Hierarchy, dict[str, Any]]:
    """Those that were given, or for a saved model its own."""
    if (saved := getattr(config, "hierloss", None)) is None:
        if tree is None:
            raise ValueError(f"{config.name_or_path!r} holds no tree, so its new head needs tree=")
        return tree, options
    check_format(saved.get("format"), config.name_or_path)
    own = Hierarchy.from_dict(saved["tree"])
    if tree is not None and tree.to_dict() != own.to_dict():
        raise ValueError(
            f"{config.name_or_path!r} was trained on another tree, {own!r}; leave out tree=, "
            "or for a new head add ignore_mismatched_sizes=True"
        )
    if config.num_labels != len(own.labels):
        raise ValueError(
            f"{config.name_or_path!r} has {len(own.labels)} labels, not {config.num_labels}; for a new head, "
            "give AutoModelForHierarchicalClassification tree= and ignore_mismatched_sizes=True"
        )
    return own, saved["options"] | options
