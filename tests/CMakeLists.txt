find_package(Catch2 3 REQUIRED)
add_compile_options(-O1)

regraft_library(support support regraft_workbench)

function(regraft_test name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name}_tests PRIVATE regraft_support Catch2::Catch2WithMain ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_tests)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT REGRAFT_RULES=${PROJECT_SOURCE_DIR}/rules)
endfunction()

regraft_test(engine)
if(REGRAFT_RUNTIME)
  regraft_test(runtime regraft_runtime)
endif()

# Every build compiles the fuzz targets, but only the sanitized one has libFuzzer to link them with.
foreach(name cases graph ops rules)
  if(REGRAFT_SANITIZE)
    add_executable(${name}_fuzzer fuzz/${name}_fuzzer.cpp)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzzer OBJECT fuzz/${name}_fuzzer.cpp)
  endif()
  target_link_libraries(${name}_fuzzer PRIVATE regraft_support)
endforeach()
