"""Inputs into features."""

from hierloss.encoders._encoder import Encoder as _Encoder
from hierloss.encoders._numeric import LinearEncoder as _LinearEncoder
from hierloss.encoders._numeric import MlpEncoder as _MlpEncoder
from hierloss.encoders._text import TextEncoder

__all__ = ["TextEncoder"]

# Saved models name an encoder by its key here, so a key is never changed or removed.
_ENCODERS: dict[str, type[_Encoder]] = {"text": TextEncoder, "linear": _LinearEncoder, "mlp": _MlpEncoder}
