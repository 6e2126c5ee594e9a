"""A saved model's `config.json`, which wraps that of its body in a model type of its own.

Under the body's type, such as `bert`, the Auto classes would build that architecture's own classifier, and
answer from its random head. A type that they do not know, they refuse.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from hierloss.encoders._pretrained import SAVED_TYPE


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
