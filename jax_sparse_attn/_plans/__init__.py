"""Work lists for the kernels, made from masks."""
