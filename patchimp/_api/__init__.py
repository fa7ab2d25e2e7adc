"""The public functions that check, plan and run."""
