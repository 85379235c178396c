lockstep_test(nn)
