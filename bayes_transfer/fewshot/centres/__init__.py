"""From features to class centres: point estimates that are fixed before any sampling."""
