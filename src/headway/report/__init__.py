"""Compare and draw benchmark records: headway's own, kernels-benchmarks' and probjax's."""
