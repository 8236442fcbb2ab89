"""Rounds, statistics and stage profiles.

The plugin imports `host` when pytest starts, so this file imports nothing.
"""
