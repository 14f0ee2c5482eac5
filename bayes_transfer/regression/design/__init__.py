"""From rows to a design matrix: the encoding, the terms, the gaps, and what may be shared."""
