"""Moves a stopped cluster to another block size by rewriting its pages. docs/convert.md is the manual."""

from pagelab.convert.phases import check_conversion, convert_cluster, survey_sizes

__all__ = ["check_conversion", "convert_cluster", "survey_sizes"]
