"""A rewrite of traced programs that leaves large products, such as per-example gradients, unbuilt.

`steps` flattens a jaxpr. `rules` describes each result that it can as one of `forms`, which are made
of `terms`. `plan` weighs each reduction of such a form against the plain steps that it would spare,
at the prices of `contraction`, and `running` runs what was chosen. `loops` lets a form leave a `scan`,
`sums` squeezes the sums that remain, and `rewrite` puts these together.
"""
