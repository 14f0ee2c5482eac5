"""The gene-deletion study of the thesis: its data, its protocol and its plot."""
