"""A user's `score_mod`, from Python to the kernels.

Every call runs it once on symbols, which gives a `tape` of its PyTorch calls and the tensors that it reads. A new tape
goes through PyTorch's tracer (`lowering`), and becomes a `program` of primitive steps with their derivatives. The
references evaluate that, and `source` turns it into device functions.
"""
