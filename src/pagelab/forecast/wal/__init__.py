"""Forecasts the WAL that recorded work would write at other block sizes.

docs/reference/forecast.md explains how.
"""
