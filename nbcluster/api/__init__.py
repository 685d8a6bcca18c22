"""What users call. Only the names that `nbcluster` itself exports are public."""
