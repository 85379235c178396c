# Defines lockstep::lockstep, the library, and lockstep::command, the program.
include("${CMAKE_CURRENT_LIST_DIR}/lockstep-targets.cmake")
