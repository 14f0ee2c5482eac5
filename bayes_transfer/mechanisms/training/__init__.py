"""The competition that trains the experts, and the reviews that reassign them."""
