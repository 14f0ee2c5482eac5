"""Table files (CSV, spreadsheets, Parquet) as typed data frames, and results as such files."""
