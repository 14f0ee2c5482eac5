"""Table files and frames in; validated, labelled columns out."""
