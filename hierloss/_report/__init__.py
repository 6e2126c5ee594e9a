"""Numbers into plots and a page."""

from hierloss._report.comparison import write_comparison_plot
from hierloss._report.findings import Findings, OperatingPoint
from hierloss._report.page import write_report

__all__ = ["Findings", "OperatingPoint", "write_comparison_plot", "write_report"]
