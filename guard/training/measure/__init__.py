"""Measure: one step's numbers on this rank."""
