"""Label logits into probabilities that can be believed, and into answers that keep a stated precision."""
