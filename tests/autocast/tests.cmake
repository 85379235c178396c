lockstep_test(autocast)
