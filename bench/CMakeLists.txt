add_executable(bench_collectives collectives.cpp)
lockstep_configure(bench_collectives)
target_link_libraries(bench_collectives PRIVATE lockstep::lockstep MPI::MPI_CXX)
