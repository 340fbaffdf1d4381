cmake_minimum_required(VERSION 3.25)
project(c_host LANGUAGES C)

if(NOT TARGET regraft::engine)
  find_package(regraft REQUIRED COMPONENTS engine)
endif()

add_executable(c_host main.c)
target_link_libraries(c_host PRIVATE regraft::engine)
