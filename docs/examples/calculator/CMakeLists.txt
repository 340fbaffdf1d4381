cmake_minimum_required(VERSION 3.25)
project(calculator LANGUAGES CXX)

if(NOT TARGET regraft::engine)
  find_package(regraft REQUIRED COMPONENTS engine)
endif()
find_path(BOOST_HEADERS boost/graph/topological_sort.hpp REQUIRED)

add_executable(calculator main.cpp parser.cpp)
target_include_directories(calculator SYSTEM PRIVATE ${BOOST_HEADERS})
target_link_libraries(calculator PRIVATE regraft::engine)
