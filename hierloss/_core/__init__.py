"""The mathematics: trees, heads, losses and decoders. It needs torch alone."""
