"""Forecasts the WAL that recorded work would write at other block sizes. docs/forecast.md explains how."""
