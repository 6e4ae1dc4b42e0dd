"""Figures of runs and their results. They are drawn without pyplot, so no window opens."""
