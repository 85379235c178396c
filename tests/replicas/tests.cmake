lockstep_test(replicas)
