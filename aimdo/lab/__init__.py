"""The policy lab: record what a program asks for, replay it under any policy, and plot the result.

`recorder` makes a `Trace`, which `jsonl` saves and loads. `replay` runs it through the real pager, policy and
ring, on the back end of `virtual`. Both write what the pager decides in a `Journal`, which `plots` draws.
"""
