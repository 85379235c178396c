# Without a GPU these skip what needs one. cuda_mock/tests.cmake runs them again on a mock.
lockstep_test(gpu)
