"""Numbers into plots and pages."""
