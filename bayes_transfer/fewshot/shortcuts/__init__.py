"""What ``environment=`` adds to the few-shot classifier: it finds shortcuts and discounts them."""
