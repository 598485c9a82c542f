"""Shows runs: as a table in the terminal, as one offline HTML file, and as exported tables and figures."""

from omnisteer.bench.report.page import report_path, write_report
from omnisteer.bench.report.run_report import Report, export, to_dataframe
from omnisteer.bench.report.terminal import build_summary, probe_table

__all__ = ["Report", "export", "probe_table", "report_path", "build_summary", "to_dataframe", "write_report"]
