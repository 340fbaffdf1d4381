cmake_minimum_required(VERSION 3.25)
project(regraft VERSION 0.1.0 LANGUAGES CXX)

option(REGRAFT_RUNTIME "Build the LibTorch runtime and the Python package" OFF)
option(REGRAFT_TESTS "Build the C++ tests" OFF)
option(REGRAFT_SANITIZE "Build with Clang's ASan, UBSan and libFuzzer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(REGRAFT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()

# Declares the library regraft_NAME, whose sources are in FOLDER and whose headers are included as
# "NAME/header.hpp". Each library has an include root of its own, so including a header of a library
# that is not linked does not compile.
function(regraft_library name folder)
  set(root ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${root})
  cmake_path(ABSOLUTE_PATH folder NORMALIZE)
  file(CREATE_LINK ${folder} ${root}/${name} SYMBOLIC)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(regraft_${name} STATIC ${sources})
  target_include_directories(regraft_${name} PUBLIC ${root})
  target_link_libraries(regraft_${name} PUBLIC ${ARGN})
endfunction()

# All that users run, without the tests.
add_custom_target(product)

add_subdirectory(engine)
if(REGRAFT_RUNTIME)
  add_subdirectory(runtime)
endif()
if(REGRAFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
