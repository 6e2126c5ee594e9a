"""A coding office's month around a trained model: review, watch, and check the archive."""
