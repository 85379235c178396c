lockstep_test(kernels)
