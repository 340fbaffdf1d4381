find_path(REGRAFT_BOOST_INCLUDE_DIR boost/unordered/unordered_flat_map.hpp REQUIRED
  DOC "The folder that holds Boost's headers")
add_library(regraft_boost INTERFACE)
target_include_directories(regraft_boost SYSTEM INTERFACE ${REGRAFT_BOOST_INCLUDE_DIR})

regraft_library(ir ir regraft_boost)
regraft_library(syntax syntax regraft_ir)
target_include_directories(regraft_syntax PUBLIC include)
regraft_library(analysis analysis regraft_ir)
regraft_library(rewrite rewrite regraft_analysis regraft_syntax)

find_package(nlohmann_json REQUIRED)
regraft_library(workbench workbench regraft_rewrite nlohmann_json::nlohmann_json)

# The command carries the files of the page that `view` writes, as string literals.
foreach(name page.html page.css page.js chart.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS workbench/page/${name})
  file(READ workbench/page/${name} content)
  file(CONFIGURE OUTPUT embedded/${name}.inc CONTENT "R\"embedded(@content@)embedded\"" @ONLY)
endforeach()
target_include_directories(regraft_workbench PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)

find_package(CLI11 REQUIRED)
regraft_library(cli cli regraft_workbench CLI11::CLI11)
add_executable(regraft cli/main.cpp)
target_link_libraries(regraft PRIVATE regraft_cli)
target_compile_definitions(regraft PRIVATE REGRAFT_VERSION="${PROJECT_VERSION}")
add_dependencies(product regraft)

# The command finds the standard sets relative to itself. A link keeps edits to them live.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/regraft)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/rules ${PROJECT_BINARY_DIR}/share/regraft/rules SYMBOLIC)
