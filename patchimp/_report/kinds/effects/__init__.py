"""Results that hold a curve for each feature."""
