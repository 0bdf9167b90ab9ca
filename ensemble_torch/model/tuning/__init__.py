"""Finds the settings that the paper takes as known. Every function here is pure."""
