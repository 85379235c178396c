lockstep_test(core)
