"""`headway check`: seeded random problems for every operator, held to the accuracy rule.

A *variant* fixes all that kernels are compiled for, and its *problems* vary the rest. Each operator's module has a
`Variant` with two methods: `draw(dice, index)` makes one, and `run(dice)` draws a problem and yields the verdicts of
each of its calls.
"""
