"""Other libraries' functions, with their own signatures, on our ops: `fla`, `causal_conv1d`, `mlx_lm` and `paddle`."""
