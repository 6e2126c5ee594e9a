"""Inputs into features."""

from hierloss.encoders._encoder import Encoder
from hierloss.encoders._text import TextEncoder

__all__ = ["Encoder", "TextEncoder"]
