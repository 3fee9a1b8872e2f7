"""The NNGP and the NTK of any layers.

`rules.py` turns a network into a `Program` of operations on the kernels between two inputs' positions. `demand.py`
finds which pairs of positions matter, and `scales.py` what each operation needs of each input alone. The program then
runs `in_torch.py`, on any device, or compiled for the `cpu/`.
"""
