"""What a person looks at after a fit: checks, doubtful labels, suggestions and the report."""
