"""Calibration, validation, hypothesis tests, summaries of draws, plots and the HTML reports."""
