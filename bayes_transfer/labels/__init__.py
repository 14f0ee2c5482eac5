"""The true classes of a batch, given any classifier's predictions and an audit of some rows."""
