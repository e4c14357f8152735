"""Training on columns that are split among silos, by tiered decentralised coordinate descent.

Das and Patterson 2021. `descent` is the method; `central` and `step` see the pooled data, as only
a simulator can.
"""
