cmake_minimum_required(VERSION 3.25)
project(run_graph LANGUAGES CXX)

if(NOT TARGET regraft::runtime)
  find_package(regraft REQUIRED COMPONENTS runtime)
endif()

add_executable(run_graph main.cpp)
target_link_libraries(run_graph PRIVATE regraft::runtime)
