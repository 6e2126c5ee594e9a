"""Fine-tuning on few rows a label, which starts from the model of the frozen encoder.

On so few rows an encoder learns them by heart within three epochs, while the head and the spelling need
about fifteen. So those are trained first, which is cheap, and fine-tuning has to beat that model.
"""

from dataclasses import replace

from hierloss._data.corpus import Corpus
from hierloss._settings import Settings
from hierloss.encoders import Encoder
from hierloss.encoders._views import body_of
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._recipe import RecipeModule, tunes_text
from hierloss.training._trainer import build_trainer, fit_for

_FEW = 10  # rows for each label


def wants_head_first(settings: Settings, corpus: Corpus, encoder: Encoder) -> bool:
    """Whether a run fine-tunes on few rows a label, finds its own length, and has one device."""
    is_free = settings.trainer.max_epochs is None and settings.trainer.one_process and corpus.has_tuning_rows
    return is_free and tunes_text(encoder) and corpus.rows["train"] < _FEW * len(corpus.tree.labels)


def train_head_first(
    settings: Settings, data: CorpusDataModule, module: RecipeModule, encoder: Encoder
) -> None:
    """Train all but the encoder's body, and make that `module`'s epoch 0."""
    trained = [weight for weight in body_of(encoder).parameters() if weight.requires_grad]
    for weight in trained:
        weight.requires_grad_(False)
    shape = {key: value for key, value in module.method.options.items() if key == "hidden"}
    settings = replace(settings, method=replace(settings.method, **shape), trainer_arguments={})
    frozen = RecipeModule(settings, data, encoder)
    fit_for(frozen.epochs, build_trainer(settings, data, checkpoint=None, verbose=False), frozen, data)
    for weight in trained:
        weight.requires_grad_(True)
    module.continue_from(frozen)
