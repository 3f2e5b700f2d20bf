"""The `pallas_mosaic`, `pallas_gpu` and `pallas_tpu` implementations.

All three run the same kernels, `srwm` and `delta_rule`, which are written against a `Layout`.
The back ends `mosaic`, `triton` and `tpu` each choose a layout and launch.
"""
