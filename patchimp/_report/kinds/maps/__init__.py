"""The kind of result that `map_attribution` makes: a value in every cell of a grid."""
