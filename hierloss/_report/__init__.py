"""Numbers into plots and a page."""

from hierloss._report.outcomes import Coded, Findings, OperatingPoint
from hierloss._report.page import write_report
from hierloss._report.plots import write_comparison_plot

__all__ = ["Coded", "Findings", "OperatingPoint", "write_comparison_plot", "write_report"]
