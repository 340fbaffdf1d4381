add_library(regraft_boost INTERFACE)
target_include_directories(regraft_boost SYSTEM INTERFACE ${REGRAFT_BOOST_INCLUDE_DIR})

regraft_library(ir ir regraft_boost)
regraft_library(syntax syntax regraft_ir)
target_include_directories(regraft_syntax PUBLIC include)
regraft_library(analysis analysis regraft_ir)
regraft_library(eval eval regraft_analysis regraft_syntax)
regraft_library(planning planning regraft_eval)
regraft_library(sema sema regraft_planning)
regraft_library(edit edit regraft_planning)
regraft_library(rewrite rewrite regraft_sema regraft_edit)

if(NOT SKBUILD)
  regraft_library(api api regraft_rewrite ${CMAKE_DL_LIBS})
  regraft_locate(api/rule_set.cpp ${regraft_LIBDIR})
  regraft_component(engine regraft regraft_api)
endif()

# A link keeps edits to the standard sets live.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${regraft_DATADIR}/regraft)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/rules ${PROJECT_BINARY_DIR}/${regraft_rules} SYMBOLIC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/rules/ DESTINATION ${regraft_rules})

if(NOT REGRAFT_COMMAND AND NOT REGRAFT_PYTHON AND NOT REGRAFT_TESTS)
  return()
endif()

find_package(Threads REQUIRED)
regraft_library(proof proof regraft_rewrite Threads::Threads)
regraft_library(tools tools regraft_rewrite nlohmann_json::nlohmann_json)

# Lets TARGET include each of the files in FOLDER as a string literal, by the name "FILE.inc".
function(regraft_embed target folder)
  foreach(name ${ARGN})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${name})
    file(READ ${folder}/${name} content)
    file(CONFIGURE OUTPUT embedded/${name}.inc CONTENT "R\"embedded(@content@)embedded\"" @ONLY)
  endforeach()
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
endfunction()

# The command carries the files of the page that `view` writes.
regraft_embed(regraft_tools tools/page page.html page.css page.js chart.js)

if(REGRAFT_COMMAND)
  regraft_library(lsp lsp regraft_tools Threads::Threads)
  # Its help for functions and keywords is the manual's.
  regraft_embed(regraft_lsp ../docs rules.md graphs.md)
  regraft_library(cli cli regraft_tools regraft_proof regraft_lsp CLI11::CLI11)
  regraft_locate("cli/main.cpp;cli/system.cpp;cli/lsp_command.cpp" ${regraft_BINDIR})
  add_executable(regraft cli/main.cpp)
  target_link_libraries(regraft PRIVATE regraft_cli)
  add_dependencies(regraft_product regraft)
  install(TARGETS regraft DESTINATION ${regraft_BINDIR})
  if(SKBUILD)
    # A conda environment keeps its C++ library above site-packages.
    set_target_properties(regraft PROPERTIES INSTALL_RPATH $ORIGIN/../../../..)
  endif()
endif()
