"""The law of any network's scale through its layers, out to tails that no sample sees.

It is measured by running the layers, so a new kind of layer needs no rule. Its seed is its own.
"""
