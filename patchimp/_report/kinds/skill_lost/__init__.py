"""Results whose importance is the skill that changed predictions lose."""
