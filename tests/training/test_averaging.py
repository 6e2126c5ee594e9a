import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.testing import assert_close

from hierloss import fit
from hierloss.encoders import TextEncoder
from tests.toy import toy_features, toy_rows


class Watch(L.Callback):
    """Sees each validation's weights as the batches do."""

    def __init__(self):
        self.seen = []

    def on_validation_batch_start(self, trainer, module, batch, index):
        self.seen += [module.method.head.weight.clone()] * (index == 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EMAWeightAveraging(decay=0.9),
        WeightAveraging,
        lambda: WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.9)),
    ],
)
@pytest.mark.parametrize("is_text", [True, False])
def test_the_averaged_weights_are_scored_and_kept(make, is_text, tiny_encoder):
    rows, watch = (toy_rows if is_text else toy_features)(300), Watch()
    options = {"encoder": TextEncoder(tiny_encoder) if is_text else "mlp", "max_epochs": 2, "verbose": False}
    model = fit(rows, batch_size=64, trainer_options={"callbacks": [make(), watch]}, **options)
    assert any(model.method.head.weight.equal(weight) for weight in watch.seen)
    plain = fit(rows, batch_size=64, **options)
    assert not model.method.head.weight.equal(plain.method.head.weight)
    states = [dict(each.encoder.named_buffers()) | each.encoder.state_dict() for each in (model, plain)]
    tables = [{name: table for name, table in state.items() if table.dtype == torch.long} for state in states]
    assert tables[0]
    assert_close(*tables)
