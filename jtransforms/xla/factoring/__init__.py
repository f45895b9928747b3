"""A rewrite of traced programs that leaves large products, such as per-example gradients, unbuilt.

`products` finds them. `rules` describes each result that it can as one of `forms`, which are made
of `terms`. `plan` weighs each reduction of such a form against the plain steps that it would spare,
at the prices of `contraction`, and `running` runs what was chosen. `loops` lets a form leave a `scan`,
and `rewrite` puts these together.
"""
