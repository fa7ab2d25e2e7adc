"""What predicts, and what it is to predict."""
