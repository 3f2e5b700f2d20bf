"""The `pallas_gpu` and `pallas_tpu` implementations.

Both run the same kernels: `cells` has one step and its transpose, and `sweeps` runs those along a
chunk of time. `gpu` and `tpu` choose a `Layout` and launch; `operators` joins them to JAX.
"""
