"""A trained model: saving, loading, prediction and export."""
