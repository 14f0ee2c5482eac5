"""Images and feature tables in; validated, labelled arrays out."""
