lockstep_test(train Boost::iostreams)
