lockstep_test(layers)
