find_package(GTest REQUIRED)

add_library(test_support STATIC)
lockstep_configure(test_support)
lockstep_add_folders(test_support support)
target_link_libraries(test_support PUBLIC lockstep::lockstep GTest::gtest GTest::gmock fmt::fmt)
target_compile_definitions(test_support PRIVATE LOCKSTEP_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# Optimising test bodies takes far longer than running them.
target_compile_options(test_support PUBLIC -O0)

# Builds the .cpp files of one folder under tests/ as the program <folder>_tests.
function(lockstep_test_program folder)
  string(MAKE_C_IDENTIFIER ${folder}_tests target)
  add_executable(${target})
  lockstep_configure(${target})
  lockstep_add_folders(${target} ${folder})
  target_link_libraries(${target} PRIVATE test_support ${ARGN})
endfunction()

# The same, registered with CTest as one single-process test.
function(lockstep_test folder)
  lockstep_test_program(${folder} GTest::gtest_main ${ARGN})
  string(MAKE_C_IDENTIFIER ${folder} name)
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# Each folder says how it is built and launched.
file(GLOB folders CONFIGURE_DEPENDS */tests.cmake)
foreach(folder IN LISTS folders)
  include(${folder})
endforeach()
