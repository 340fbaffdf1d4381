# Finds the libraries that the chosen parts need, and names all that are missing at once.

if(REGRAFT_PYTHON)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
  # A conda environment has its headers above its Python, also when it has not been activated.
  cmake_path(GET Python_EXECUTABLE PARENT_PATH python_folder)
  if(EXISTS ${python_folder}/../conda-meta)
    cmake_path(GET python_folder PARENT_PATH python_prefix)
    list(APPEND CMAKE_PREFIX_PATH ${python_prefix})
  endif()
endif()

macro(regraft_require is_found name debian conda)
  if(NOT ${is_found})
    list(APPEND regraft_missing "${name}")
    string(APPEND regraft_debian " ${debian}")
    string(APPEND regraft_conda " ${conda}")
  endif()
endmacro()

find_path(REGRAFT_BOOST_INCLUDE_DIR boost/unordered/unordered_flat_map.hpp
  DOC "The folder that holds Boost's headers")
regraft_require(REGRAFT_BOOST_INCLUDE_DIR "Boost 1.81 or later" libboost1.81-dev libboost-headers)
if(REGRAFT_COMMAND OR REGRAFT_PYTHON OR REGRAFT_TESTS)
  find_package(nlohmann_json QUIET)
  regraft_require(nlohmann_json_FOUND nlohmann_json nlohmann-json3-dev nlohmann_json)
endif()
if(REGRAFT_COMMAND)
  find_package(CLI11 QUIET)
  regraft_require(CLI11_FOUND CLI11 libcli11-dev cli11)
endif()
if(REGRAFT_PYTHON)
  regraft_require(Python_FOUND "the headers of Python 3.11 or later" python3-dev python)
endif()

if(regraft_missing)
  list(JOIN regraft_missing ", " regraft_missing)
  message(FATAL_ERROR "regraft cannot be built without ${regraft_missing}. "
    "On Debian 12, or with conda:\n"
    "  apt install${regraft_debian}\n"
    "  conda install -c conda-forge${regraft_conda}\n"
    "If you have them elsewhere, name their prefix in CMAKE_PREFIX_PATH.")
endif()
