"""Results that share out each prediction among the features."""
