"""What every layer shares: errors, columns, rows and strata."""
