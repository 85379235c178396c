lockstep_test_program(dist MPI::MPI_CXX)

function(lockstep_dist_test name ranks filter)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none
    -n ${ranks} $<TARGET_FILE:dist_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT
    "LOCKSTEP_TIMEOUT=120;OMPI_MCA_pml=ob1;OMPI_MCA_btl_tcp_if_include=lo;OMPI_MCA_oob_tcp_if_include=lo")
endfunction()

foreach(ranks 1 2 3 4)
  lockstep_dist_test(dist_${ranks}_ranks ${ranks} "-Huge.*:NineRanks.*")
endforeach()
lockstep_dist_test(dist_9_ranks 9 "NineRanks.*")
lockstep_dist_test(dist_huge 2 "Huge.*")
