"""Calibration measures, plots and the HTML report."""
