# Runs at install time. Installs the headers that users include, and those that they reach, and no others.
cmake_policy(VERSION 3.25)
cmake_path(ABSOLUTE_PATH include_folder BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}/")

set(waiting lockstep/lockstep.h lockstep/dist/mpi.h lockstep/kernels/backend.h)
set(installed "")
while(waiting)
  list(POP_FRONT waiting header)
  if(header IN_LIST installed)
    continue()
  endif()
  list(APPEND installed ${header})
  cmake_path(GET header PARENT_PATH folder)
  file(INSTALL "${source_folder}/${header}" DESTINATION "${include_folder}/${folder}")

  file(STRINGS "${source_folder}/${header}" includes REGEX "^ *# *include *[\"<]lockstep/")
  string(REGEX MATCHALL "lockstep/[A-Za-z0-9_/]+\\.h" includes "${includes}")
  list(APPEND waiting ${includes})
endwhile()
