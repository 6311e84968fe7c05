"""A run as one HTML file that needs no other. These modules lay it out; only the templates write markup."""

from pagelab.report.runs.html.document import Bar, BarChart, Preface, to_html

__all__ = ["Bar", "BarChart", "Preface", "to_html"]
