"""Share out the difference between two rows' predictions by the gradients between them.

``share of an element = (own - donor) * mean gradient on the straight path from donor to own``

`trial` checks that a model's gradients can explain it, and gives a `differentiator`, which takes a
feed through that formula. `path` finds the mean gradient in any framework's tensors, `torch` and
`keras` differentiate, `output_weights` follows what is scored, and `sums` adds up the shares.
"""
