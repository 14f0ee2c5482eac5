"""What a fit gives: predictions, effects, the report and the file."""
