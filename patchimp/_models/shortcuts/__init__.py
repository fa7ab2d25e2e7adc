"""Routes that reuse the work a swap leaves unchanged."""
